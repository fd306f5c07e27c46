"""A model's signature as clients see it, with a name for every tensor."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.errors import UnsupportedError
from xlapy.importers.model import Signature
from xlapy.ir import TensorType
from xlapy.serving.servables.interface import SignatureDef, TensorSpec
from xlapy.text.syntax import DeclaredType, OpenTensorType


def signature_def(signature: Signature) -> SignatureDef:
    """Tensors with no name are `input0`, `output0` and so on."""
    names, types = [x.name for x in signature.inputs], [x.type for x in signature.inputs]
    return SignatureDef(
        _specs("input", names, types),
        _specs("output", signature.output_names, signature.outputs),
    )


def _specs(role: str, names: Sequence[str], types: Sequence[DeclaredType]) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for index, type_ in enumerate(types):
        if not isinstance(type_, TensorType | OpenTensorType):
            raise UnsupportedError(f"{role} {index} is {type_}, and requests carry only tensors")
        name = (names[index] if index < len(names) else "") or f"{role}{index}"
        while name in specs:
            name += f"_{index}"
        specs[name] = TensorSpec(type_.element.dtype, type_.shape)
    return specs
