"""Formulas for the ops whose sizes may stay open, which the bridge would need as numbers."""

from xlapy.importers.tensorflow.rules import indexing, lists, numbers, shapes, windows  # noqa: F401
from xlapy.importers.tensorflow.rules.registry import RULES

__all__ = ["RULES"]
