"""One signature of a model: its compiled shapes, and how a request reaches one."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import cast

import numpy as np
from attrs import define, evolve

from xlapy import runtime
from xlapy.errors import CheckError, LimitError, UnsupportedError, XlapyError
from xlapy.importers.model import Model
from xlapy.ir import Array, TensorType
from xlapy.passes.rows import NotProvenError
from xlapy.runtime import CompiledModel
from xlapy.runtime.buckets import Trim
from xlapy.runtime.model_file import Precompiled, refuse_shape
from xlapy.runtime.open_sizes import common_rows, has_open_rows, prove_batchable
from xlapy.serving.batching import BatchQueue, NotBatchableError, call_now
from xlapy.serving.servables.interface import LoadContext, SignatureDef, Tensors, TensorSpec
from xlapy.serving.servables.shapes import Family, Program, ShapeCache
from xlapy.serving.servables.signatures import signature_def
from xlapy.serving.status import Code, log

#: To check a model at load, its open sizes are set to the first of these that it accepts.
_TRIAL_SIZES = (1, 16, 224)
#: Handing a run to another thread and back takes about this long.
QUICK_SECONDS = 0.0002
#: The most that the estimate of a run's time grows by at once.
_GROWTH = 1.2
_LARGE_BYTES = 1 << 20
#: With one of these, the time of a run depends on the values in it.
_UNSTEADY_OPS = frozenset({"while", "case", "custom_call"})


@define(eq=False)
class _Program:
    compiled: CompiledModel
    types: Sequence[TensorType]
    #: Made-up inputs could keep a loop from ending, and cannot stand for those that set shapes.
    takes_samples: bool
    #: Whether each run does the same work, and waits for no device.
    is_steady: bool
    _seconds: float = math.inf

    @property
    def is_quick(self) -> bool:
        return self.is_steady and self._seconds < QUICK_SECONDS

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        start = time.perf_counter()
        try:
            # Copies, so that replies hold no device memory, but none that doubles a large result.
            results = self.compiled(*arrays)
            return [np.array(x) if x.nbytes < _LARGE_BYTES else np.asarray(x) for x in results]
        finally:
            # One slow run is more likely the machine's doing than the program's.
            self._seconds = min(time.perf_counter() - start, _GROWTH * self._seconds)

    def warm_up(self) -> None:
        if self.takes_samples:
            # Ones suit an index or a mask, but need not pass the model's checks.
            with suppress(CheckError):
                self([np.ones(each.shape, each.element.dtype) for each in self.types])

    def working_bytes(self) -> int:
        parts = self.compiled.report.placements
        return max((x.input_bytes + x.output_bytes + x.scratch_bytes for x in parts), default=0)


class Endpoint:
    """Making one compiles what is known ahead, and needs no device memory until `warm_up`."""

    def __init__(self, model: Model, context: LoadContext) -> None:
        self._tensors = signature_def(model.signature)
        self._model, self._context = model, context
        self._static = [i for i, each in enumerate(model.signature.inputs) if each.is_static]
        self._batching = context.batching if has_open_rows(model.signature) else None
        self._cache = ShapeCache(context.options.max_compiled_shapes)
        self._file = model.file if isinstance(model, Precompiled) and not self._static else None
        self._buckets = model.buckets if isinstance(model, Precompiled) else None
        if self._batching and self._file and not self._file.batchable_rows:
            self._stop_batching(self._file.why_not_batchable)
        self._ahead = self._compile_ahead()

    @property
    def signature(self) -> SignatureDef:
        return self._tensors

    def estimate_memory(self) -> int | None:
        """The weights, which all shapes share, and one run. None if nothing is compiled yet."""
        if not self._ahead:
            return None
        reports = [each.compiled.report for each in self._ahead]
        weights = max(sum(x.constant_bytes for x in report.placements) for report in reports)
        return weights + max(each.working_bytes() for each in self._ahead)

    def warm_up(self) -> None:
        for program in self._ahead:
            program.warm_up()
        for program in self._ahead:
            self._keep(program)
        self._ahead = []

    def submit(self, queue: BatchQueue, inputs: Tensors) -> Future[Tensors]:
        arrays = [inputs[name] for name in self._tensors.inputs]
        if self._batching and (rows := common_rows(arrays)):
            self._batching.check_request(rows)
            if not self._file or rows <= self._file.batchable_rows:
                padded, finish = self._pad(arrays, keep_rows=True)
                size = self._batching.padded_size(rows)
                family, after = self._find(padded, min(rows, size) if self._file else size)
                if not _is_refused(after):
                    alone = partial(self.predict, inputs)
                    return queue.submit(family, padded, finish, after, alone=alone)
        run, family, after = self._alone(arrays)
        if isinstance(program := family.programs.get(0), _Program) and program.is_quick:
            return call_now(run)
        return queue.call(run, after)

    def predict(self, inputs: Tensors) -> Tensors:
        run, _, after = self._alone([inputs[name] for name in self._tensors.inputs])
        if after:
            after.result()
        return run()

    def close(self) -> None:
        self._ahead = []
        self._cache.close()

    @property
    def _name(self) -> str:
        return f"the model {self._model.name}".strip()

    def _stop_batching(self, problem: object) -> None:
        log.warning("%s is not batched: %s", self._name, problem)
        self._batching = None

    def _prove(self, types: Sequence[TensorType]) -> None:
        """Raise `NotProvenError` unless requests with these other sizes may share a batch."""
        assert self._batching is not None
        prove_batchable(self._model, types, self._batching.largest_request)

    def _alone(
        self, arrays: list[Array]
    ) -> tuple[Callable[[], Tensors], Family, Future[None] | None]:
        arrays, finish = self._pad(arrays, keep_rows=False)
        family, after = self._find(arrays, 0)
        return lambda: finish(family.run(arrays)), family, after

    def _pad(
        self, arrays: list[Array], keep_rows: bool
    ) -> tuple[list[Array], Callable[[Sequence[Array]], Tensors]]:
        """The arrays grown to the model's own buckets, and what trims and names their results."""
        trim: Trim = tuple
        if buckets := self._buckets:
            if keep_rows:
                inner = [x for x in buckets.dimensions if all(axis for _, axis in x.inputs)]
                buckets = evolve(buckets, dimensions=tuple(inner))
            arrays, trim = buckets.pad(arrays)
        return arrays, lambda results: dict(zip(self._tensors.outputs, trim(results)))

    def _find(self, arrays: Sequence[Array], size: int) -> tuple[Family, Future[None] | None]:
        """A `size` of 0 asks for exactly these shapes."""
        statics = {index: arrays[index] for index in self._static}
        key = _key(arrays, bool(size)), *[value.tobytes() for value in statics.values()]
        if self._file:
            family = self._cache.get(key)
            if family is None or max(family.programs) < size:
                types = map(TensorType.of, arrays)
                refuse_shape("the request", types, self._file.programs, self._buckets)
            return family, None
        return self._cache.find(key, size, partial(self._new_family, arrays, statics, bool(size)))

    def _new_family(
        self, arrays: Sequence[Array], statics: dict[int, Array], batched: bool
    ) -> Family:
        """A graph may differ with the other sizes, so each set of them has its own proof."""
        types = list(map(TensorType.of, arrays))
        family = self._family(types, statics, batched)
        compile, prove = family.compile, cache(partial(self._prove, types))

        def prove_and_compile(size: int) -> Program:
            try:
                prove()
            except NotProvenError as error:
                log.warning("%s is not batched for %s: %s", self._name, types, error)
                raise NotBatchableError(Code.FAILED_PRECONDITION, str(error)) from None
            return compile(size)

        family.compile = prove_and_compile if batched else compile
        return family

    def _family(
        self, types: Sequence[TensorType], statics: dict[int, Array], batched: bool
    ) -> Family:
        pad = self._batching.padded_size if self._batching and batched and not self._file else None
        return Family(self._cache, partial(self._compile_and_warm, types, statics), pad)

    def _keep(self, program: _Program) -> None:
        """For requests of exactly its shapes, and as one size of a batch."""
        rows = common_rows(program.types) if self._batching else 0
        for size in {0, rows}:
            family = self._family(program.types, {}, bool(size))
            self._cache.pin((_key(program.types, bool(size)),), family).programs[size] = program

    def _compile_ahead(self) -> list[_Program]:
        if self._file:
            saved = [cast("Sequence[TensorType]", key[0]) for key in self._file.programs]
            return [self._compile(types, {}, 0) for types in saved]
        specs = list(self._tensors.inputs.values())
        if self._static or any(spec.shape is None for spec in specs):
            return []
        is_guess = any(None in (spec.shape or ())[1:] for spec in specs)
        sizes: Sequence[int] = [0]
        if self._batching and is_guess:
            sizes = [self._batching.padded_size(2)]
        elif self._batching:
            sizes = self._batching.allowed_batch_sizes or sorted({1, self._batching.padded_size(2)})
        for trial in _TRIAL_SIZES:
            types = [_filled(spec, trial) for spec in specs]
            try:
                if self._batching:
                    # Sizes that the model cannot take say nothing about its rows.
                    self._model.specialize(types)
                    self._prove(types)
                return [self._compile(types, {}, size) for size in sizes]
            except NotProvenError as error:
                self._stop_batching(error)
                return self._compile_ahead()
            except (UnsupportedError, LimitError):
                raise
            except XlapyError as error:
                if not self._model.signature.is_open:
                    raise
                problem = error
        if not is_guess:
            raise problem
        log.warning("%s cannot be checked until a request gives its sizes: %s", self._name, problem)
        return []

    def _compile_and_warm(
        self, types: Sequence[TensorType], statics: dict[int, Array], size: int
    ) -> _Program:
        program = self._compile(types, statics, size)
        # Made-up inputs would double the memory of a large request that waits for this.
        if size or sum(each.nbytes for each in types) < _LARGE_BYTES:
            program.warm_up()
        return program

    def _compile(
        self, types: Sequence[TensorType], statics: dict[int, Array], size: int
    ) -> _Program:
        if size:
            types = [TensorType((size, *each.shape[1:]), each.element) for each in types]
        options, device = self._context.options, self._context.device
        compiled = runtime.compile(self._model, fallback=options.fallback, device=device, lazy=True)
        compiled.prepare(*types, static_values=statics)
        report = compiled.report
        names = {step.op for step in report.host_steps}.union(*[x.ops for x in report.placements])
        for name in names & {"infeed", "outfeed"}:
            raise UnsupportedError(f"the model has an {name}, which no request can serve")
        varies = report.host_steps or any(name.split()[0] in _UNSTEADY_OPS for name in names)
        is_steady = device.host_memory is not None and not varies
        program = _Program(compiled, types, not statics and "while" not in names, is_steady)
        if (needed := program.working_bytes()) > options.max_request_memory_bytes:
            limit = f"--max_request_memory_bytes, {options.max_request_memory_bytes:,}"
            raise LimitError(f"a run on {list(types)} needs {needed:,} bytes, more than {limit}")
        if moved := report.fallbacks:
            log.warning(
                "%d node(s) of %s fall back to %s", len(moved), self._name, moved[0].backend
            )
        return program


def _is_refused(attempt: Future[None] | None) -> bool:
    if attempt is None or not attempt.done() or attempt.cancelled():
        return False
    return isinstance(attempt.exception(), NotBatchableError)


def _key(tensors: Sequence[Array] | Sequence[TensorType], batched: bool) -> Hashable:
    return batched, *[each.shape[batched:] for each in tensors]


def _filled(spec: TensorSpec, size: int) -> TensorType:
    shape = [size if each is None else each for each in spec.shape or ()]
    return TensorType(shape, TensorType.of(np.empty(0, spec.dtype)).element)
