"""The importer for PyTorch's ATen graphs. It needs the `torch` extra."""

from xlapy.errors import XlapyError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise XlapyError("reading PyTorch needs the torch extra: pip install 'xlapy[torch]'") from error

from xlapy.importers.aten import operators  # noqa: F401
