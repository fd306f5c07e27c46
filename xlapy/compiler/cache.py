"""The compile cache on disk. Whatever goes wrong with it is only a miss."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from attrs import evolve

from xlapy.archive import container
from xlapy.archive.encoding import Encoder, digest_of
from xlapy.backend import ArchiveError, Compiler, pack, unpack
from xlapy.backend.store import Store
from xlapy.compiler.program import PROGRAM_CLASSES, CompiledProgram
from xlapy.compiler.sources import fingerprint
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Producer, Target
from xlapy.errors import XlapyError
from xlapy.ir import Array
from xlapy.ir.mapping import MIN_MAPPED_BYTES, chunks, is_frozen
from xlapy.ir.weights import WeakViews
from xlapy.threads import submit_or_run

ORIGIN = "the compile cache"
_READING_THREADS = 4
_held_blobs = WeakViews()


def compile_through_cache(stages: Stages) -> CompiledProgram:
    """The program of `stages`, or the one that an earlier compile of the same left on disk."""
    entry = None
    if _is_cacheable(stages) and (store := Store.open()):
        with contextlib.suppress(XlapyError, OSError):
            entry = _Entry(store, stages)
            return entry.load()
    program = stages.program
    if entry:
        with contextlib.suppress(XlapyError, OSError):
            entry.save(program)
    return program


def _is_cacheable(stages: Stages) -> bool:
    loads = type(stages.target.compiler).load_executable is not Compiler.load_executable
    return loads and stages.settings.passes.dump is None


def _identify(target: Target) -> tuple[Producer, str]:
    if (sources := fingerprint(target)) is None:
        raise ArchiveError(f"there is no telling whether {target.name!r} has changed")
    return target.producer, sources


class _Entry:
    def __init__(self, store: Store, stages: Stages) -> None:
        self._store, self._stages = store, stages
        settings, encoder = stages.settings, Encoder()
        fallback = settings.fallback
        # Every setting counts, except those that only matter when the model runs.
        options = evolve(
            settings,
            fallback=getattr(fallback, "spec", fallback),
            custom_calls={},
            cache_size=0,
            feed_timeout=None,
            poison=False,
            seed=None,
            compile_on_call=True,
            exact_shapes=False,
        )
        callbacks = sorted(settings.custom_calls)
        key = encoder.encode((_identify(stages.target), options, callbacks, stages.graph))
        self._name = f"{digest_of(json.dumps(key).encode())}.program"
        #: The model's own weights, which need no copy on disk.
        self._given = encoder.blobs

    def load(self) -> CompiledProgram:
        with self._store.read(self._name) as file:
            shared, archive = container.read(file)
        blobs = self._given | self._shared_blobs(shared)
        stored: tuple[CompiledProgram, object] = unpack(archive, PROGRAM_CLASSES, blobs.__getitem__)
        program, made_by = stored
        fallback = self._fallback(program)
        if fallback and _identify(fallback) != made_by:
            raise ArchiveError("the fallback backend has changed")
        return program.loaded(self._stages.target, fallback, ORIGIN)

    def save(self, program: CompiledProgram) -> None:
        fallback, encoder = self._fallback(program), Encoder()
        tree = encoder.encode((program.serialized(), fallback and _identify(fallback)))
        blobs = {name: blob for name, blob in encoder.blobs.items() if name not in self._given}
        if sum(blob.size for blob in blobs.values()) > self._store.limit // 2:
            return
        # A large blob has a file of its own, which every shape of the model shares.
        shared = [name for name, blob in blobs.items() if blob.size >= MIN_MAPPED_BYTES]
        for name in shared:
            if is_frozen(blob := blobs.pop(name)):
                _held_blobs.put(name, blob)  # Or a hit for another shape would read it again.
            if not self._store.touch(name):
                self._store.write(name, (chunk.data for chunk in chunks(blob)))
        self._store.write(self._name, pack((shared, b"".join(container.pieces(tree, blobs)))))
        self._store.trim()

    def _fallback(self, program: CompiledProgram) -> Target | None:
        """Only a program that falls back depends on that backend, so it is not in the key."""
        return Target.of(self._stages.settings.fallback_backend()) if program.fallback else None

    def _shared_blobs(self, names: Sequence[str]) -> dict[str, Array]:
        held = {name: blob for name in names if (blob := _held_blobs.get(name)) is not None}
        for name in held:
            self._store.touch(name)
        with ThreadPoolExecutor(_READING_THREADS) as threads:
            reads = {
                x: submit_or_run(threads, partial(self._read_blob, x))
                for x in names
                if x not in held
            }
        return held | {name: read.result() for name, read in reads.items()}

    def _read_blob(self, digest: str) -> Array:
        with self._store.read(digest) as file:
            try:
                blob = container.read_blob(file, os.fstat(file.fileno()).st_size, digest)
            except ArchiveError:
                self._store.remove(digest)
                raise
        _held_blobs.put(digest, blob)
        return blob
