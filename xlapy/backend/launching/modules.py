"""Loaded code: once in a process for each device, and built once on a machine."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from attrs import frozen

from xlapy.archive.container import pack, read
from xlapy.archive.encoding import digest_of
from xlapy.backend.errors import (
    BackendError,
    BackendUnavailableError,
    OutOfMemoryError,
    describe_exception,
)
from xlapy.backend.launching.driver import Driver, Handle
from xlapy.backend.launching.launch_list import DeviceCode
from xlapy.backend.launching.lifetimes import Lifetimes
from xlapy.backend.store import Store
from xlapy.errors import UnsupportedError
from xlapy.threads import fork_safe

_KERNELS_NAMED = 3


@frozen(eq=False)
class Module:
    """It stays loaded for as long as anything holds this."""

    handle: Handle


class Modules:
    """`before_unloading` is called with a module's handle. It must not refer to `lifetimes`."""

    def __init__(
        self, driver: Driver, lifetimes: Lifetimes, before_unloading: Callable[[Handle], object]
    ) -> None:
        self._driver, self._lifetimes = driver, lifetimes
        self._unload = partial(_unload, driver, before_unloading)
        self._by_code = weakref.WeakValueDictionary[DeviceCode, Module]()
        self._by_owner = weakref.WeakKeyDictionary[object, Module]()
        self._loading = fork_safe(threading.Lock())
        #: How many modules the driver has built, and how many it loaded from the cache instead.
        self.built = self.cached = 0

    def get(self, owner: object, code: DeviceCode) -> Module:
        """Loaded on first use, and kept while `owner` lives. The driver must be active."""
        if (module := self._by_owner.get(owner)) is not None:
            return module
        with self._loading:
            if (module := self._by_code.get(code)) is None:
                self._lifetimes.sweep()
                module = self._by_code[code] = Module(self._load(code))
                self._lifetimes.destroy_with(module, partial(self._unload, module.handle))
            self._by_owner[owner] = module
        return module

    def _load(self, code: DeviceCode) -> Handle:
        driver = self._driver
        store = Store.open() if type(driver).binary is not Driver.binary else None
        if store is None:
            return self._build(code)
        kind = f"{type(driver).__module__}.{type(driver).__qualname__}"
        name = f"{digest_of(pack((code, kind, driver.description.name, driver.version)))}.binary"
        # Whatever goes wrong with the cache is only a miss.
        with suppress(Exception), store.read(name) as file:
            module = driver.load_binary(code, read(file))
            self.cached += 1
            return module
        module = self._build(code)
        with suppress(Exception):
            if (binary := driver.binary(module)) and len(binary) <= store.limit // 2:
                store.write(name, pack(bytes(binary)))
                store.trim()
        return module

    def _build(self, code: DeviceCode) -> Handle:
        try:
            module = self._driver.load(code)
        except (UnsupportedError, BackendUnavailableError, OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            self._driver.wait_for_device()  # It raises if the device is at fault, and not the code.
            raise BackendError(_failure(code, describe_exception(error))) from error
        self.built += 1
        return module


def _failure(code: DeviceCode, log: str) -> str:
    suspects = [name for name in code.kernels if name in log] or code.kernels
    others = len(suspects) - _KERNELS_NAMED
    named = ", ".join(suspects[:_KERNELS_NAMED]) + (f" and {others} more" if others > 0 else "")
    return f"the driver cannot build {named}:\n{log.rstrip()}"


def _unload(driver: Driver, before: Callable[[Handle], object], module: Handle) -> None:
    before(module)
    driver.unload(module)
