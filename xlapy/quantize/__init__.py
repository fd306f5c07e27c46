"""Quantization: with ranges recorded on sample data, or by groups of weights with none."""

from xlapy.quantize.api import quantize
from xlapy.quantize.options import RescaleRule
from xlapy.quantize.profile import Profile

__all__ = ["Profile", "RescaleRule", "quantize"]
