"""The worker's requests, answered through bundles. It leaves the device to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

import xlapy
from xlapy.backend import BackendError
from xlapy.backend.compiler import makes_bundles
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import parse
from xlapy.ir import Array, Builder, Function, TensorType
from xlapy.runtime.ahead_of_time import NEEDED_FOR_BUNDLES
from xlapy_conformance import worker
from xlapy_conformance.bundles.program import BundleProgram, DiedError, NoBundleError, target_of
from xlapy_conformance.bundles.properties import BUNDLE_PROPERTIES
from xlapy_conformance.case import is_literal
from xlapy_conformance.corpus.running import Execute
from xlapy_conformance.encoding import Json, decode_arrays, encode_arrays
from xlapy_conformance.interface.properties import BrokenPromiseError, Subject
from xlapy_conformance.outcomes import Outcome


class BundleWorker(worker.Worker):
    def __init__(self, spec: str) -> None:
        super().__init__(spec)
        self._built = lru_cache(maxsize=2)(self._build)

    def open(self, device: bool = True, threads: int = 1) -> Json:
        self._threads = threads
        return super().open(device=False)

    def _device_name(self) -> str:
        """It tries one bundle, so that a run in which none can work ends at once."""
        vector = TensorType((2,), Subject(self._backend, "", 0).element)
        try:
            program = BundleProgram(Builder.trace([vector] * 2, Builder.add), self._backend)
        except (NoBundleError, UnsupportedError) as error:
            if isinstance(error, UnsupportedError) and makes_bundles(type(self._target.compiler)):
                return "bundles"
            raise BackendError(f"it makes no bundles ({error}); {NEEDED_FOR_BUNDLES}") from None
        with suppress(DiedError, BrokenPromiseError):  # The checks will report those.
            program.run([[np.ones(2, vector.dtype)] * 2])
        return f"bundles for {target_of(program.manifest)}"

    def _build(self, program: str) -> tuple[Function, BundleProgram]:
        function: Function = parse(program).specialize().main
        return function, BundleProgram(function, self._backend, self._threads)

    def run(self, program: str, inputs: list[Json], op: str) -> Json:
        """A bundle has no fallback, so what would need one is unsupported."""
        function, bundle = self._built(program)
        try:
            calls = [encode_arrays(each) for each in bundle.call_twice(decode_arrays(inputs))]
        except BrokenPromiseError as error:
            return {"outcome": Outcome.WRONG, "message": str(error)}
        is_whole = self._takes_whole(xlapy.compile(function, self._backend, lazy=True), op)
        return {
            "outcome": Outcome.NATIVE if is_whole else Outcome.LOWERED,
            "calls": [each for at, each in enumerate(calls) if each not in calls[:at]],
            "computed": not all(map(is_literal, function.nodes)),
        }

    def _properties(self) -> Mapping[str, Callable[[Any], None]]:
        return BUNDLE_PROPERTIES

    def _corpus_runner(self) -> Execute:
        def execute(function: Function, arguments: Sequence[Array]) -> Sequence[Array]:
            bundle = BundleProgram(function, self._backend, self._threads)
            return bundle.run([arguments], has_pool=True)[0].results()

        return execute


def start(spec: str) -> Callable[[bytes], list[bytes]]:
    return worker.start(spec, BundleWorker)
