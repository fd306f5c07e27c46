"""The custom ops with which `transformers` multiplies by a mixture's experts when it is traced."""

from __future__ import annotations

import torch

from xlapy.importers.aten.operators.products import grouped_depth, grouped_rows
from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.tensor import Tensor

_library = torch.library.Library("xlapy", "FRAGMENT")
_library.define("grouped_mm(Tensor input, Tensor weight, Tensor offs) -> Tensor")
_library.impl("grouped_mm", lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[2]), "Meta")

#: Ops of ours with the same schemas, so that reading a file does not need their package.
STAND_INS = {
    "torch.ops.transformers.grouped_mm_fallback.default": torch.ops.xlapy.grouped_mm.default
}

aten("transformers.grouped_mm_fallback", "xlapy.grouped_mm")(grouped_rows)


@aten("transformers.grouped_mm_fallback_backward")
def grouped_gradients(
    x: Tensor, weights: Tensor, ends: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    of_rows = grouped_rows(gradient, weights.transpose(0, 2, 1), ends)
    return of_rows, grouped_depth(x.transpose(1, 0), gradient, ends)
