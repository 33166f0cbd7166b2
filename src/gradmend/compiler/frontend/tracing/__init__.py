"""Turns a Python function into a graph, by interpreting its syntax tree over traced arrays."""

from gradmend.compiler.frontend.tracing.driver import Captured, Output, Request, capture, capture_graph
from gradmend.compiler.frontend.tracing.facts import Facts

__all__ = ["Captured", "Facts", "Output", "Request", "capture", "capture_graph"]
