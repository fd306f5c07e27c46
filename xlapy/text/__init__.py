"""StableHLO text to a syntax tree, and graph to text."""

from xlapy.text.printer import print_module

__all__ = ["print_module"]
