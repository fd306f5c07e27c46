"""One signature of a model: what is compiled at load, and how a request reaches a program."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np
from attrs import evolve

from xlapy.errors import CheckError, LimitError, UnsupportedError, XlapyError
from xlapy.importers.model import Model
from xlapy.importers.trace import NeedsValueError
from xlapy.ir import I32, Array, TensorType
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.batchable import Verdict, common_rows, has_open_rows, judge, with_rows
from xlapy.runtime.buckets import Trim
from xlapy.runtime.model_file import ModelFile, Precompiled
from xlapy.runtime.programs import Call
from xlapy.serving.batching import BatchQueue, PostponedError, call_now, then
from xlapy.serving.servables.batches import Group, run_on_host
from xlapy.serving.servables.compiles import CompileThread, ServedModel, op_names, working_bytes
from xlapy.serving.servables.interface import LoadContext, SignatureDef, Tensors, TensorSpec
from xlapy.serving.servables.signatures import signature_def
from xlapy.serving.status import log

#: To check a model at load, its open sizes are set to the first of these that it accepts.
_TRIAL_SIZES = (1, 16, 224)
#: Handing a run to another thread and back takes about this long.
QUICK_SECONDS = 0.0002
#: The most that the estimate of a run's time grows by at once.
_GROWTH = 1.2
#: How many shapes' times are remembered.
_TIMED_SHAPES = 256


class Endpoint:
    """Making one compiles what is known ahead, and needs no device memory until `warm_up`."""

    def __init__(self, model: Model, context: LoadContext) -> None:
        self._tensors = signature_def(model.signature)
        self._model, self._context = model, context
        self._batching = context.batching if has_open_rows(model.signature) else None
        self._thread = CompileThread(context.options.max_compiled_shapes)
        self._alone = ServedModel(model, context, self._thread)
        self._file = model.file if isinstance(model, Precompiled) else None
        #: A graph may differ with the sizes, so each range of them has its own verdict.
        self._groups: deque[Group] = deque(maxlen=context.options.max_compiled_shapes)
        self._seconds: dict[object, float] = {}
        #: What to run once before the first request.
        self._ahead: list[tuple[ServedModel, Sequence[TensorType]]] = []
        if self._file:
            self._open_file(self._file)
        else:
            self._compile_ahead()

    @property
    def signature(self) -> SignatureDef:
        return self._tensors

    def estimate_memory(self) -> int | None:
        """The weights, which all shapes share, and one run. None if nothing is compiled yet."""
        if not (programs := [x.program for each in self._models() for x in each.programs.held()]):
            return None
        weights = max(sum(x.constant_bytes for x in each.report.placements) for each in programs)
        return weights + max(map(working_bytes, programs))

    def warm_up(self) -> None:
        for model in self._models():
            model.programs.load_all()
        for model, types in self._ahead:
            held = [each.program for each in model.programs.held()]
            # Made-up inputs could keep a loop from ending, and must not set a shape.
            if not any("while" in op_names(x) or (x.extents and x.extents.values) for x in held):
                # Ones suit an index or a mask, but need not pass the model's checks.
                with suppress(CheckError, PostponedError):
                    self._run(model, [np.ones(each.shape, each.dtype) for each in types])
        self._ahead = []

    def submit(self, queue: BatchQueue, inputs: Tensors) -> Future[Tensors]:
        arrays = [inputs[name] for name in self._tensors.inputs]
        if self._batching and (rows := common_rows(arrays)):
            self._batching.check_request(rows)
            if self._may_share(arrays, rows):
                types = list(map(TensorType.of, arrays))
                if group := self._group_of(types):
                    return self._submit_to(queue, group, arrays)
                if not self._file:
                    proof = partial(self._thread.submit, partial(self._prove, types))
                    again = partial(self._submit_again, queue, types, arrays)
                    return then(queue.call(again, proof), dict)
        return self._submit_to(queue, None, arrays)

    def predict(self, inputs: Tensors) -> Tensors:
        while True:
            try:
                return self._run_alone([inputs[name] for name in self._tensors.inputs])
            except PostponedError as postponed:
                compiled = postponed.start()
            compiled.result()

    def close(self) -> None:
        self._thread.close()
        self._groups.clear()
        self._ahead = []
        del self._alone

    @property
    def _name(self) -> str:
        return f"the model {self._model.name}".strip()

    def _models(self) -> set[ServedModel]:
        return {self._alone, *[each.model for each in self._groups if each.model]}

    def _submit_again(
        self, queue: BatchQueue, types: Sequence[TensorType], arrays: list[Array]
    ) -> Future[Tensors]:
        return self._submit_to(queue, self._group_of(types), arrays)

    def _submit_to(
        self, queue: BatchQueue, group: Group | None, arrays: list[Array]
    ) -> Future[Tensors]:
        if group and group.model:
            padded, cut = self._pad(arrays)
            lane, given, trim = group.prepared(padded)
            return queue.submit(lane, given, lambda results: self._named(cut(trim(results))))
        seconds = self._seconds.get(_shapes(arrays), math.inf)
        if seconds < QUICK_SECONDS and self._alone.programs.is_steady:
            with suppress(PostponedError):
                return call_now(partial(self._run_alone, arrays))
        return queue.call(partial(self._run_alone, arrays))

    def _pad(self, arrays: list[Array]) -> tuple[list[Array], Trim]:
        """A file with no masks pads a request to the same bucket whether or not it runs alone."""
        if not self._file or self._file.has_masks or not (buckets := self._file.buckets):
            return arrays, tuple
        inner = [x for x in buckets.dimensions if all(axis for _, axis in x.inputs)]
        return evolve(buckets, dimensions=tuple(inner)).pad(arrays)

    def _named(self, results: Sequence[Array]) -> Tensors:
        return dict(zip(self._tensors.outputs, results))

    def _run_alone(self, arrays: Sequence[Array]) -> Tensors:
        return self._named(self._run(self._alone, arrays))

    def _run(self, model: ServedModel, arrays: Sequence[Array]) -> list[Array]:
        start, key = time.perf_counter(), _shapes(arrays)
        results = run_on_host(model, arrays)
        if len(self._seconds) >= _TIMED_SHAPES:
            self._seconds.clear()
        # One slow run is more likely the machine's doing than the program's.
        longest = _GROWTH * self._seconds.get(key, math.inf)
        self._seconds[key] = min(time.perf_counter() - start, longest)
        return results

    def _may_share(self, arrays: Sequence[Array], rows: int) -> bool:
        assert self._batching is not None
        if self._file:
            return rows <= self._file.batchable_rows
        # Padding would triple the memory of so large a request. One that is split takes less.
        is_large = sum(x.nbytes for x in arrays) > self._context.options.max_request_bytes
        return not is_large or rows > self._batching.largest_batch

    def _group_of(self, types: Sequence[TensorType]) -> Group | None:
        if self._file and not self._file.has_masks:
            return self._groups[0]
        return next((x for x in list(self._groups) if x.verdict.sizes(types) is not None), None)

    def _prove(self, types: Sequence[TensorType]) -> None:
        """If it cannot, the request runs alone, and gets whatever error it then has."""
        if not self._group_of(types):
            with suppress(XlapyError):
                self._add_group(types)

    def _add_group(self, types: Sequence[TensorType]) -> Group:
        assert self._batching is not None
        verdict, model = judge(self._model, types, self._batching.largest_request)
        served = self._alone
        if model is not self._model:
            served = ServedModel(model, self._context, self._thread)
            if self._declines_masks(served, with_rows(types, 1), verdict):
                verdict = evolve(verdict, why_one_shape="the backend declines the masks")
                served = self._alone
        if len(self._groups) != self._groups.maxlen:
            self._log(verdict, types)
        sizes = self._batching.allowed_batch_sizes or range(1, self._batching.largest_batch + 1)
        group = Group(
            verdict, None if verdict.problem else served, sizes, not verdict.why_one_shape
        )
        self._groups.append(group)
        return group

    def _declines_masks(
        self, masked: ServedModel, types: Sequence[TensorType], verdict: Verdict
    ) -> bool:
        try:
            count = masked.count_declined([*types, *_lengths(verdict)])
            return bool(count) and count > self._alone.count_declined(types)
        except UnsupportedError:
            return True

    def _log(self, verdict: Verdict, types: Sequence[TensorType]) -> None:
        scope = f" for inputs like {list(with_rows(types, 1))}" if self._groups else ""
        if verdict.problem:
            log.warning("%s is not batched%s: %s", self._name, scope, verdict.problem)
        elif (cause := verdict.why_one_shape) and any(x for _, x in verdict.extents.places):
            log.warning("%s batches only requests of one shape%s: %s", self._name, scope, cause)

    def _open_file(self, file: ModelFile) -> None:
        self._ahead = _saved_shapes(self._alone)
        if not self._batching:
            return
        if not file.batchable_rows:
            log.warning("%s is not batched: %s", self._name, file.why_not_batchable)
            self._batching = None
            return
        self._groups = deque()
        for at, verdict in enumerate(file.verdicts or [Verdict(Extents(types=()))]):
            model, ragged = self._alone, file.ragged.get(at)
            if ragged:
                source = evolve(
                    cast("Precompiled", self._model), signature=ragged.signature, file=ragged
                )
                model = ServedModel(source, self._context, self._thread)
                self._ahead += _saved_shapes(model)
            held = model.programs.held()
            sizes: Sequence[int] = sorted({common_rows(each.types) for each in held} - {0})
            if file.has_masks and any(
                x.program.extents and (0, 0) in x.program.extents.places for x in held
            ):
                sizes = range(1, sizes[-1] + 1)
            needs_nothing = file.has_masks and not (
                verdict.why_one_shape or verdict.extents.lengths
            )
            is_ragged = bool(ragged or needs_nothing)
            self._groups.append(
                Group(verdict, None if verdict.problem else model, sizes, is_ragged)
            )

    def _compile_ahead(self) -> None:
        specs = list(self._tensors.inputs.values())
        if any(spec.shape is None for spec in specs):
            return
        is_guess = any(None in (spec.shape or ())[1:] for spec in specs)
        for trial in _TRIAL_SIZES:
            try:
                with suppress(NeedsValueError):
                    self._compile_for([_filled(spec, trial) for spec in specs], is_guess)
                return
            except (UnsupportedError, LimitError):
                raise
            except XlapyError as error:
                if not self._model.signature.has_open_types:
                    raise
                problem = error
        if not is_guess:
            raise problem
        log.warning("%s cannot be checked until a request gives its sizes: %s", self._name, problem)

    def _first_group(self, types: Sequence[TensorType]) -> Group:
        """Sizes of 1 may hide a sum or a branch, so the proof that most requests use has larger."""
        specs = self._tensors.inputs.values()
        with suppress(XlapyError):
            if not self._groups:
                self._add_group([_filled(spec, _TRIAL_SIZES[1]) for spec in specs])
        return self._group_of(types) or self._add_group(types)

    def _compile_for(self, types: Sequence[TensorType], is_guess: bool) -> None:
        model, shapes = self._alone, [types]
        if self._batching and (group := self._first_group(types)).model:
            allowed = () if is_guess else self._batching.allowed_batch_sizes
            lengths = _lengths(group.verdict) if group.is_ragged else []
            model, sizes = group.model, allowed or [self._batching.padded_size(1)]
            shapes = [with_rows([*types, *lengths], each) for each in sizes]
        if self._groups and not any(each.verdict.extents.places for each in self._groups):
            # It has no trace with open rows, so a proof for each new shape would only delay it.
            self._batching = None
        for each in shapes:
            model.prepare(*each, load=False)
            self._ahead.append((model, each))


def _saved_shapes(model: ServedModel) -> list[tuple[ServedModel, Sequence[TensorType]]]:
    """A program's capacities need not be sizes that it serves."""
    model.programs.restore_all()
    held = [
        each for each in model.programs.held() if each.sizes_for(Call(each.types, {})) is not None
    ]
    return [(model, cast("Sequence[TensorType]", each.types)) for each in held]


def _lengths(verdict: Verdict) -> list[TensorType]:
    """The further inputs of a batch of one row."""
    return [TensorType((1,), I32)] * len(verdict.extents.lengths)


def _shapes(arrays: Sequence[Array]) -> object:
    return tuple([each.shape for each in arrays])


def _filled(spec: TensorSpec, size: int) -> TensorType:
    shape = [size if each is None else each for each in spec.shape or ()]
    return TensorType(shape, TensorType.of(np.empty(0, spec.dtype)).element)
