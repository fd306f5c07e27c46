"""Which requests to one signature share a batch, and how each gets its own answer out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from attrs import define, frozen

from xlapy.errors import XlapyError
from xlapy.ir import Array, TensorType
from xlapy.ir.formulas import evaluate
from xlapy.runtime.batchable import Verdict
from xlapy.runtime.padded_array import corner
from xlapy.serving.servables.compiles import ServedModel

#: Lengths up to this share a batch. Longer ones do with those up to the same power of two.
_SHORT = 64
#: Larger results are not copied, which would double them.
_LARGE_BYTES = 1 << 20

Trim: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


def run_on_host(model: ServedModel, arrays: Sequence[Array]) -> list[Array]:
    """Copies, so that replies hold no device memory."""
    return [np.array(x) if x.nbytes < _LARGE_BYTES else np.asarray(x) for x in model(*arrays)]


@define(eq=False)
class Group:
    """The requests that one verdict is about."""

    verdict: Verdict
    #: None if they run alone.
    model: ServedModel | None
    #: The numbers of rows that a batch may have, increasing.
    sizes: Sequence[int]
    is_ragged: bool = False

    def prepared(self, arrays: Sequence[Array]) -> tuple[Lane, list[Array], Trim]:
        """Where a request waits, what it adds to a batch, and what trims its results."""
        shapes = tuple(each.shape[1:] for each in arrays)
        if not self.is_ragged:
            return Lane(self, shapes), list(arrays), list
        extents, sizes = self.verdict.extents, self.verdict.sizes(list(map(TensorType.of, arrays)))
        assert sizes is not None
        lengths = [np.full(len(arrays[0]), evaluate(x, sizes), np.int32) for x in extents.lengths]
        real = [
            corner([evaluate(x, sizes) for x in shape[1:]]) for shape in extents.shapes.values()
        ]
        classes = tuple(tuple((max(x, _SHORT) - 1).bit_length() for x in each) for each in shapes)

        def trim(results: Sequence[Array]) -> list[Array]:
            return [each[:, *part] for each, part in zip(results, real)]

        return Lane(self, classes), [*arrays, *lengths], trim


@frozen
class Lane:
    """A batch runner. Equal ones share batches, so none is kept once its requests have run."""

    group: Group
    key: tuple[tuple[int, ...], ...]

    @property
    def is_ragged(self) -> bool:
        return self.group.is_ragged

    def sizes(self, waiting_rows: int) -> Sequence[int]:
        group = self.group
        if isinstance(group.sizes, range) and group.model and group.model.programs.is_exact:
            # Each number of rows would take a program of its own.
            return [*[1 << x for x in range((group.sizes[-1] - 1).bit_length())], group.sizes[-1]]
        return group.sizes

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        group = self.group
        assert group.model
        types = [TensorType.of(each) for each in arrays[: len(group.verdict.extents.types)]]
        if group.is_ragged and group.verdict.sizes(types) is None:
            raise XlapyError("the longest sizes of these requests do not go together")
        return run_on_host(group.model, arrays)
