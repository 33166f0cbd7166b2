"""Questions about a source file's syntax tree, and edits to it that keep its layout."""

from gradmend.fix.syntax.document import Document, Span
from gradmend.fix.syntax.edit import Edit
from gradmend.fix.syntax.nodes import argument, callee, find, positional, receiver

__all__ = ["Document", "Edit", "Span", "argument", "callee", "find", "positional", "receiver"]
