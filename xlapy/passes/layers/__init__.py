"""Finds attention, RMS norm and rotary embedding written out, for a backend that gains by it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xlapy.ir import Function, Node
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.layers.attention import find_attention
from xlapy.passes.layers.rotary import find_rotary_embeddings
from xlapy.passes.rebuild import bottom_up
from xlapy.passes.recognition import find_rms_norms


def recognize_layers(function: Function, wanted: Callable[[Node], bool]) -> Function:
    """A formula stays as it is written unless the node that would replace it is `wanted`.

    Expects a simplified function with no dead code and no common subexpressions.
    """
    for find in (find_attention, find_rotary_embeddings, find_rms_norms):
        found = bottom_up(function, partial(find, wanted=wanted))
        function = found if found is function else eliminate_dead_code(found)
    return function
