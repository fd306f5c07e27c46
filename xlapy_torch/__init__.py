"""The entry points by which PyTorch finds xlapy. Importing this changes nothing in PyTorch."""

from xlapy_torch.fallback import FallbackWarning
from xlapy_torch.reporting import compilations

__all__ = ["FallbackWarning", "compilations"]
