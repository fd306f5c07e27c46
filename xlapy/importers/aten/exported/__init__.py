"""Models from what `torch.export` makes: an `ExportedProgram`, or the file that it is saved in."""

from xlapy.importers.aten.exported.in_memory import from_exported_program
from xlapy.importers.aten.exported.pt2 import load_pt2

__all__ = ["from_exported_program", "load_pt2"]
