"""Profile-guided quantization: record ranges on sample data, then compute in integers."""

from xlapy.quantize.api import quantize
from xlapy.quantize.options import RescaleRule
from xlapy.quantize.profile import Profile

__all__ = ["Profile", "RescaleRule", "quantize"]
