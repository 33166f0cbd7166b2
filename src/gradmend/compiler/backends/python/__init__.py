"""Runs a function on real values at each call, and differentiates the record of that run."""

from gradmend.compiler.backends.python.route import host_function, run

__all__ = ["host_function", "run"]
