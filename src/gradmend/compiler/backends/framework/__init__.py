"""The tensor route: a captured graph as the framework's own ops, which the framework differentiates."""

from gradmend.compiler.backends.framework.lowering import lower
from gradmend.compiler.backends.framework.verdicts import Verdict, judge

__all__ = ["Verdict", "judge", "lower"]
