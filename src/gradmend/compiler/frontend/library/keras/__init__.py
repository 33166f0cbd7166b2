"""Keras's functions, which mean the same on every backend."""

from gradmend.compiler.frontend.library.keras import backend, ops

__all__ = ["backend", "ops"]
