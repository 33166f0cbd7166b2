"""Series and data frames of traced values. Their labels are real, so pandas itself aligns, selects and groups."""

from gradmend.compiler.frontend.library.pandas import adoption

__all__ = ["adoption"]
