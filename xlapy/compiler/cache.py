"""The compile cache on disk. Whatever goes wrong with it is only a miss."""

from __future__ import annotations

import contextlib
import json
import weakref

from attrs import evolve

from xlapy.archive.container import assemble
from xlapy.archive.encoding import Encoder, digest_of
from xlapy.backend import ArchiveError, Compiler, get_backend, unpack
from xlapy.compiler.programs import PROGRAM_CLASSES, Maker, RestoredProgram, SavedProgram
from xlapy.compiler.settings import DEFAULT_BACKEND
from xlapy.compiler.sources import fingerprint
from xlapy.compiler.stages import Stages
from xlapy.compiler.store import Store
from xlapy.compiler.target import Target
from xlapy.errors import XlapyError
from xlapy.ir import Array

ORIGIN = "the compile cache"
#: A blob this large has a file of its own, which every shape of the model shares.
_SHARED_BYTES = 1 << 16
_loaded_blobs: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


def compile_through_cache(stages: Stages) -> Stages | RestoredProgram:
    """`stages`, compiled; or what an earlier compile of the same left on disk."""
    entry = None
    if _is_cacheable(stages) and (store := Store.open()):
        with contextlib.suppress(XlapyError, OSError):
            entry = _Entry(store, stages)
            return entry.load()
    stages.compile()
    if entry:
        with contextlib.suppress(XlapyError, OSError):
            entry.save()
    return stages


def _is_cacheable(stages: Stages) -> bool:
    loads = type(stages.target.compiler).load_executable is not Compiler.load_executable
    return loads and stages.settings.passes.dump is None


def _identify(target: Target) -> tuple[Maker, str]:
    if (sources := fingerprint(target)) is None:
        raise ArchiveError(f"there is no telling whether {target.name!r} has changed")
    return Maker.of(target), sources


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
            compile_on_call=True,
        )
        callbacks = sorted(settings.custom_calls)
        key = encoder.encode((_identify(stages.target), options, callbacks, stages.graph))
        self._name = f"{digest_of(json.dumps(key).encode())}.program"
        #: The model's own weights, which need no copy on disk.
        self._given = encoder.blobs

    def load(self) -> RestoredProgram:
        saved, made_by = unpack(self._store.read(self._name), PROGRAM_CLASSES, self._blob)
        fallback = self._fallback(saved)
        if fallback and _identify(fallback) != made_by:
            raise ArchiveError("the fallback backend has changed")
        return RestoredProgram(saved, self._stages.target, fallback, ORIGIN)

    def save(self) -> None:
        saved, encoder = SavedProgram.of(self._stages), Encoder()
        fallback = self._fallback(saved)
        tree = encoder.encode((saved, fallback and _identify(fallback)))
        blobs = {name: blob for name, blob in encoder.blobs.items() if name not in self._given}
        if sum(blob.size for blob in blobs.values()) > self._store.limit // 2:
            return
        for name in [name for name, blob in blobs.items() if blob.size >= _SHARED_BYTES]:
            blob = blobs.pop(name)
            if not self._store.touch(name):
                self._store.write(name, blob.data)
        self._store.write(self._name, assemble(tree, blobs))
        self._store.trim()

    def _fallback(self, saved: SavedProgram) -> Target | None:
        """Only a program that falls back depends on that backend, so it is not in the key."""
        wanted = self._stages.settings.fallback
        if saved.fallback is None or wanted is False:
            return None
        return Target.of(get_backend(DEFAULT_BACKEND if wanted is True else wanted))

    def _blob(self, digest: str) -> Array:
        blob = self._given.get(digest, _loaded_blobs.get(digest))
        if blob is None:
            blob = self._store.read(digest)
            if digest_of(blob) != digest:
                self._store.remove(digest)
                raise ArchiveError("a file of weights is damaged")
            _loaded_blobs[digest] = blob
        return blob
