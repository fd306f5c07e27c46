"""The order of a signature's inputs and outputs, which TensorFlow stores by name alone."""

from __future__ import annotations

import re
from collections.abc import Sequence

from attrs import evolve

from xlapy.importers.tensorflow.bridge import Computation
from xlapy.importers.tensorflow.graphs import Body, Library, Port

_WRAPPER = "signature_wrapper"


def in_source_order(computation: Computation) -> Computation:
    """The inputs as the exported function took them, and `output_2` before `output_10`."""
    body, names = computation.body, [name for name, _ in computation.outputs]
    inputs = _argument_order(computation.graph.library, body, body.parameters)
    outputs = list(range(len(names)))
    if all(re.fullmatch("output_[0-9]{1,9}", name) for name in names):
        outputs.sort(key=lambda index: int(names[index].removeprefix("output_")))
    parameters = tuple(body.parameters[index] for index in inputs)
    results = tuple(body.results[index] for index in outputs)
    return evolve(
        computation,
        body=evolve(body, parameters=parameters, results=results),
        inputs=tuple(computation.inputs[index] for index in inputs),
        outputs=tuple(computation.outputs[index] for index in outputs),
    )


def _argument_order(
    library: Library, body: Body, ports: Sequence[Port], is_wrapper: bool = False
) -> list[int]:
    """A signature is a wrapper that takes keywords, and passes them on in the function's order."""
    for step in body.needed():
        if step.op.endswith("PartitionedCall") and set(ports) <= set(step.inputs):
            (name,), places = step.functions(), [step.inputs.index(port) for port in ports]
            if _WRAPPER in name:
                inner = [library[name].parameters[place] for place in places]
                return _argument_order(library, library[name], inner, is_wrapper=True)
            if is_wrapper:
                return sorted(range(len(ports)), key=places.__getitem__)
    return list(range(len(ports)))
