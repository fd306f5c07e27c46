"""A compiled model for a server: it compiles off the request threads, and only so often."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from attrs import evolve

from xlapy.compiler.program import CompiledProgram
from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.model import Model
from xlapy.ir import TensorType, Type
from xlapy.passes.hidden import is_for_checks
from xlapy.runtime import CompiledModel, compile
from xlapy.runtime.programs import Call, Programs, Specialization
from xlapy.runtime.recipe import Recipe
from xlapy.serving.batching import PostponedError
from xlapy.serving.servables.interface import LoadContext
from xlapy.serving.status import Code, ServingError, as_serving_error, log

#: Once the first programs have used up the limit, a new one is compiled at most this often.
SECONDS_PER_EXTRA_SHAPE = 10.0
#: After so many programs, the log says why more are needed.
_REPEATED_COMPILES = 4
#: Inputs of this size are worth a program of their own, if the weights are smaller still.
_LARGE_INPUT_BYTES = 8 << 20
#: With one of these, the time of a run depends on the values in it.
_UNSTEADY_OPS = frozenset({"while", "case", "custom_call"})


class _TooLargeError(LimitError):
    """A program needs more memory than one run may have."""


class CompileThread:
    """Of one signature. It makes `limit` programs at once, and then one at a slow rate."""

    def __init__(self, limit: int, now: Callable[[], float] = time.monotonic) -> None:
        self._limit, self._now = limit, now
        self._thread = ThreadPoolExecutor(1, "xlapy-compile")
        self._lock = threading.Lock()
        self._allowance, self._counted_at = float(limit), now()
        self._suggested: Future[None] | None = None
        #: What the job in progress must leave of the allowance. None at load, when all is free.
        self._keeping: int | None = None

    def submit(self, job: Callable[[], object], *, is_needed: bool = True) -> Future[None]:
        """One that no request waits for leaves half the allowance, and queues behind no other."""
        with self._lock:
            if not is_needed and self._suggested and not self._suggested.done():
                return self._suggested
            future = self._thread.submit(self._run, job, 0 if is_needed else self._limit // 2)
            self._suggested = self._suggested if is_needed else future
            return future

    def _run(self, job: Callable[[], object], keeping: int) -> None:
        self._keeping = keeping
        try:
            job()
            return
        except BaseException as failure:
            error = as_serving_error(failure)
        finally:
            self._keeping = None
        raise error

    def spend(self) -> None:
        """For a job that is about to compile."""
        if self._keeping is None:
            return
        now = self._now()
        earned = (now - self._counted_at) / SECONDS_PER_EXTRA_SHAPE
        self._allowance, self._counted_at = min(self._allowance + earned, self._limit), now
        if self._allowance < self._keeping + 1:
            raise ServingError(
                Code.RESOURCE_EXHAUSTED,
                f"too many inputs that each need a compile: after the first {self._limit}, this "
                f"version compiles one more every {SECONDS_PER_EXTRA_SHAPE:g} s. Send fewer "
                "different shapes, or raise --max_compiled_shapes",
            )
        self._allowance -= 1

    @property
    def is_in_job(self) -> bool:
        return self._keeping is not None

    @property
    def has_spare(self) -> bool:
        """Whether a compile that is not needed would leave half the allowance."""
        return self._allowance >= self._limit // 2 + 1

    def refund(self) -> None:
        """A request that the model refuses costs only a trace, and must not starve the others."""
        self._allowance += self.is_in_job

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def op_names(program: CompiledProgram) -> set[str]:
    report = program.report
    names = {step.op for step in report.host_steps}.union(*[x.ops for x in report.placements])
    return {name.split()[0] for name in names}


def _has_data_sizes(program: CompiledProgram) -> bool:
    extents = program.extents
    return bool(extents and (extents.values or extents.measures or extents.checked))


def working_bytes(program: CompiledProgram) -> int:
    parts = program.report.placements
    return max((x.input_bytes + x.output_bytes + x.scratch_bytes for x in parts), default=0)


class ServedPrograms(Programs):
    """A call that needs a compile raises `PostponedError`, and is made again after that."""

    def __init__(self, served: CompiledModel, context: LoadContext, thread: CompileThread) -> None:
        sizes = served.buckets.sizes if served.buckets else {}
        super().__init__(served.model, served._target, served._settings, sizes)
        self._context, self._thread = context, thread
        #: Whether each run of one shape does the same work, and waits for no device.
        self.is_steady = context.device.host_memory is not None
        #: Whether a program has had to be for exact sizes, where capacities were asked for.
        self.is_exact = False
        for each in self.held():
            self._admit(each.program)

    def serving(self, call: Call) -> tuple[Specialization, dict[int, int]]:
        found = self.find(call)
        is_exact = found and found[0].types == call.types
        if self.may_compile and not is_exact and self._would_be_mostly_copies(call):
            raise PostponedError(partial(self._thread.submit, partial(self._compile_exact, call)))
        if self.may_compile and not found:
            raise PostponedError(partial(self._thread.submit, partial(super().serving, call)))
        return super().serving(call)

    def load_all(self) -> None:
        for each in self.held():
            self.load(each, lambda: self._context.device)

    def _compile_exact(self, call: Call) -> None:
        if self._thread.has_spare:
            self.prepare(call, is_exact=True)

    def _would_be_mostly_copies(self, call: Call) -> bool:
        """Padding copies the inputs and the results. For a small model, a compile costs less."""
        size = sum(each.nbytes for each in call.types if isinstance(each, TensorType))
        if size < _LARGE_INPUT_BYTES or not self._thread.has_spare:
            return False
        programs = [each.program for each in self.held()]
        weights = (x.constant_bytes for each in programs for x in each.report.placements)
        return size > max(weights, default=0) and not any(map(_has_data_sizes, programs))

    def _compile_closer(self, loose: Specialization, call: Call) -> None:
        calls, loose.calls = loose.calls, []
        job = partial(super()._compile_closer, loose, Call(call.types, {}))

        def with_those_calls() -> None:
            loose.calls = calls
            job()

        self._thread.submit(with_those_calls, is_needed=False)

    def _compile(self, recipe: Recipe, *, is_asked_for: bool = False) -> Specialization:
        self._thread.spend()
        try:
            return super()._compile(recipe, is_asked_for=True)
        except _TooLargeError as error:
            if not (recipe.request.open_axes or recipe.limits):
                raise
            # The request itself may fit where its capacities do not.
            return super()._compile(recipe.without_room(str(error)), is_asked_for=True)
        except XlapyError:
            self._thread.refund()
            raise

    def _keep(self, made: Specialization, recipe: Recipe) -> None:
        self._admit(made.program)
        if self._thread.is_in_job:  # Before any request finds it, and builds it on its own thread.
            self.load(made, lambda: self._context.device)
        self.is_exact = self.is_exact or bool(recipe.reasons and not made.program.extents)
        if recipe.reasons and self.compilations == _REPEATED_COMPILES:
            log.warning("%s keeps compiling: %s", self._name, "; ".join(recipe.reasons))
        # One that only measures sizes from data is kept too, for the call that is made again.
        super()._keep(made, evolve(recipe, error=None))
        self._dropped.clear()

    @property
    def _name(self) -> str:
        return f"the model {self._model.name}".strip()

    def _admit(self, program: CompiledProgram) -> None:
        names, report = op_names(program), program.report
        for name in names & {"infeed", "outfeed"}:
            raise UnsupportedError(f"the model has an {name}, which no request can serve")
        if (needed := working_bytes(program)) > (
            most := self._context.options.max_request_memory_bytes
        ):
            limit = f"--max_request_memory_bytes, {most:,}"
            raise _TooLargeError(
                f"a run on {', '.join(report.inputs)} needs {needed:,} bytes, more than {limit}"
            )
        if report.host_steps or names & _UNSTEADY_OPS or _has_data_sizes(program):
            self.is_steady = False
        if moved := report.fallbacks:
            log.warning(
                "%d node(s) of %s fall back to %s", len(moved), self._name, moved[0].backend
            )


class ServedModel(CompiledModel):
    def __init__(self, model: Model, context: LoadContext, thread: CompileThread) -> None:
        options, batching, device = context.options, context.batching, context.device
        ahead = len(batching.allowed_batch_sizes) if batching else 0
        size = options.max_compiled_shapes + ahead + 2
        plain = compile(model, None, options.fallback, device=device, lazy=True, cache_size=size)
        super().__init__(model, plain.backend, plain._settings, device, plain.buckets)
        self._programs = self.programs = ServedPrograms(self, context, thread)

    def count_declined(self, types: Sequence[Type]) -> int:
        """How many nodes the backend cannot run, besides those of checks."""
        stages = self.stages(*types)
        return sum(not is_for_checks(x) for x in stages.target.declined_nodes(stages.lowered))
