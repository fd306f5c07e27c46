"""Compares a backend with the reference. The search itself is in `xlapy.diagnose`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xlapy.backend import Backend, get_backend
from xlapy.diagnose.findings import Difference
from xlapy.diagnose.search import find_difference
from xlapy.importers.model import Model
from xlapy.ir import Function, Module
from xlapy.runtime.api import as_model, compile
from xlapy.runtime.arguments import bind_arguments, inputs_by_position


def diff(
    model: Model | Module | Function,
    backend: str | Backend,
    inputs: Sequence[Any] | Mapping[str, Any] = (),
) -> Difference:
    """Compare `backend` with the reference on these inputs, given in order or by name."""
    model = as_model(model)
    given = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    types, leaves = bind_arguments(model.signature, *given)
    trace = model.trace(model.request(types, inputs_by_position(types, leaves)))
    graph = _measured_graph(model, *given) if trace.symbols.from_data else trace.module.main
    arguments = [leaf if leaf is None else np.asarray(leaf) for leaf in leaves]
    return find_difference(graph, get_backend(backend), arguments)


def _measured_graph(model: Model, arrays: Sequence[Any], named: Mapping[str, Any]) -> Function:
    """Padded to capacities that hold the sizes from data which these inputs lead to."""
    run = compile(model, "reference", lazy=True)
    run(*arrays, **named)
    used = run._programs.latest
    assert used and used.recipe
    return used.recipe.stages()[0].graph
