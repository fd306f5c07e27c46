"""The record that a plugin's hook returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from attrs import evolve, field, frozen, has
from attrs.converters import optional

from xlapy.backend.collectives import Collectives
from xlapy.backend.compiler import Compiler, takes_whole_graphs
from xlapy.backend.errors import BackendError, BackendUnavailableError, describe_exception, suggest
from xlapy.backend.executor import StreamExecutor
from xlapy.backend.host import HostMemoryExecutor
from xlapy.backend.layouts import ConvolutionLayout
from xlapy.backend.options import NoOptions, format_options, parse_options
from xlapy.backend.rescaling import RescaleRule
from xlapy.backend.transfer import DenseTransferManager, TransferManager
from xlapy.ir import ElementType, Node, TensorType, element_type, ops
from xlapy.ir.ops.quantized_group import GROUPED, Product, computed_by

#: The version of the backend contract. It rises only when existing plugins would break.
API_VERSION = 1

Part = TypeVar("Part")


def _element_set(elements: Iterable[Any] | None) -> frozenset[ElementType] | None:
    return None if elements is None else frozenset(map(element_type, elements))


def as_strings(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def sharing_ops(names: Iterable[str]) -> frozenset[str]:
    given = frozenset(as_strings(names))
    kinds = [each for each in vars(ops).values() if isinstance(each, type)]
    known = {x.name for x in kinds if issubclass(x, GROUPED) and not issubclass(x, Product)}
    for name in sorted(given - known):
        raise BackendError(f"shared_scales cannot name {name!r}: {suggest(name, known)}")
    return given


@frozen
class Deviation:
    """A declared departure from the spec, which the conformance kit allows for and reports."""

    #: "accuracy" widens the error budget to `ulps`.
    kind: Literal["flushes_subnormals", "ignores_zero_sign", "loses_nans", "accuracy"]
    reason: str = ""
    #: The names of the ops that it affects; if empty, all.
    ops: tuple[str, ...] = field(default=(), converter=tuple[str, ...])
    #: The element types that it affects; if None, all.
    elements: frozenset[ElementType] | None = field(default=None, converter=_element_set)
    ulps: float = 0

    def applies_to(self, node: Node) -> bool:
        named = not self.ops or node.op.name in self.ops
        return named and (self.elements is None or not self.elements.isdisjoint(node.elements))


@frozen
class Capabilities:
    """Limits that hold for every op. `supports` is never asked about a node outside them."""

    elements: frozenset[ElementType] | None = field(default=None, converter=_element_set)
    max_rank: int | None = None
    deviations: tuple[Deviation, ...] = field(default=(), converter=tuple[Deviation, ...])
    #: The greatest size of one axis.
    max_dimension: int | None = None
    convolution_layout: ConvolutionLayout | None = None
    #: What 64-bit indices become in a model that is narrowed with `precision=`.
    index_type: ElementType | None = field(default=None, converter=optional(element_type))
    #: On a device with no booleans, the type that holds them as 0 and 1.
    boolean_type: ElementType | None = field(default=None, converter=optional(element_type))
    #: How its `Rescale` rounds, and how wide a multiplier it takes. Any other is lowered.
    rescale: RescaleRule | None = None
    #: The quantization schemas that it computes, best first. Empty means any.
    schemas: tuple[str, ...] = field(default=(), converter=tuple[str, ...])
    #: The ops, such as "add" or "concatenate", whose quantized operands and result must all have
    #: one scale and zero point.
    shared_scales: frozenset[str] = field(default=frozenset(), converter=sharing_ops)

    def objection(self, node: Node) -> str | None:
        """Why `node` is outside these limits, or None if it is within them."""
        layout, op = self.convolution_layout, computed_by(node.op)
        rescale = node.op.rescale if isinstance(node.op, ops.Quantized) else op
        if layout and isinstance(op, ops.Convolution) and layout.applied_to(op) != op:
            return f"the device convolves only {layout.image} with {layout.kernel}"
        if (rule := self.rescale) and isinstance(rescale, ops.Rescale) and not rule.allows(rescale):
            return f"the device rescales only as {rule}"
        must_share = op.name in self.shared_scales
        if must_share and isinstance(node.op, ops.Quantized) and not node.op.shares_one_scale:
            return f"the device's quantized {op.name} has one scale for its operands and result"
        if self.elements is None and self.max_rank is None and self.max_dimension is None:
            return None
        for type_ in (*node.operand_types, *node.result_types):
            if isinstance(type_, TensorType):
                if self.elements is not None and type_.element not in self.elements:
                    return f"the device has no {type_.element}"
                if self.max_rank is not None and type_.rank > self.max_rank:
                    return f"the device's rank limit is {self.max_rank}"
                if self.max_dimension and max(type_.shape, default=0) > self.max_dimension:
                    return f"the device's limit on a dimension is {self.max_dimension}"
        return None


def _default_options(options: Any) -> Any:
    return options() if isinstance(options, type) else options


@frozen(kw_only=True)
class Backend:
    """Holds factories, so that making one opens no device.

    Each callable may take no argument. One that has a required parameter, or one named `options`,
    gets the parsed options; `make_executor` may also have one named `ordinal`.
    """

    name: str
    api_version: int
    make_compiler: Callable[..., Compiler]
    make_executor: Callable[..., StreamExecutor] = HostMemoryExecutor
    make_transfer_manager: Callable[..., TransferManager] = DenseTransferManager
    make_collectives: Callable[..., Collectives] = Collectives
    #: One line for `xlapy backends`.
    summary: str = ""
    #: The plugin's own version.
    version: str = ""
    #: Its earlier versions whose saved code it still loads, as patterns such as "1.*".
    reads_versions: tuple[str, ...] = field(default=(), converter=as_strings)
    #: Give a frozen attrs class whose fields all have defaults. Reads back as an instance of it.
    options: Any = field(default=NoOptions, converter=_default_options)
    capabilities: Capabilities = Capabilities()
    #: Gives the reason why this machine cannot run it, or None if it can.
    check_available: Callable[..., str | None] = lambda: None
    count_devices: Callable[..., int] = lambda: 1
    #: A module through which it loads a driver that may take over signals or spoil `fork`. Until
    #: the process has imported that, a listing checks the backend in a child.
    driver_module: str = ""

    @property
    def spec(self) -> str:
        """Its name with the options that differ from their defaults, such as `cpu:threads=1`."""
        defaults = format_options(type(self.options)())
        given = format_options(self.options).items()
        changed = ",".join(f"{name}={value}" for name, value in given if value != defaults[name])
        return f"{self.name}:{changed}" if changed else self.name

    def with_options(self, text: str) -> Backend:
        """A copy with options such as `threads=1,mode=emulate` applied."""
        try:
            return evolve(self, options=parse_options(self.options, text))
        except BackendError as error:
            raise BackendError(f"backend {self.name!r}: {error}") from None

    def validate(self) -> None:
        """Refuse a wrong version or a missing method, as far as that shows without a device."""
        if self.api_version != API_VERSION:
            raise BackendError(
                f"backend {self.name!r} is written for API version {self.api_version!r}, "
                f"but this xlapy has version {API_VERSION}"
            )
        if not has(type(self.options)):
            raise BackendError(f"the options of backend {self.name!r} must be an attrs class")
        for factory, interface in (
            (self.make_compiler, Compiler),
            (self.make_executor, StreamExecutor),
            (self.make_transfer_manager, TransferManager),
        ):
            if isinstance(factory, type):
                self._check_class(factory, interface)

    def unavailable_reason(self) -> str | None:
        try:
            return _call(self.check_available, self.options)
        except Exception as error:
            return describe_exception(error)

    def device_count(self) -> int:
        return 0 if self.unavailable_reason() else _call(self.count_devices, self.options)

    def create_compiler(self) -> Compiler:
        return self._create(self.make_compiler, Compiler)

    def deviations(self) -> tuple[Deviation, ...]:
        """All that it declares: those of its capabilities, and those of its compiler."""
        return (*self.capabilities.deviations, *self.create_compiler().deviations())

    def create_transfer_manager(self) -> TransferManager:
        return self._create(self.make_transfer_manager, TransferManager)

    def create_collectives(self) -> Collectives:
        return self._create(self.make_collectives, Collectives)

    def create_executor(self, ordinal: int = 0) -> StreamExecutor:
        """Open a device."""
        if reason := self.unavailable_reason():
            raise BackendUnavailableError(f"backend {self.name!r} is unavailable: {reason}")
        count = _call(self.count_devices, self.options)
        if not 0 <= ordinal < count:
            raise BackendError(f"backend {self.name!r} has {count} device(s), so no {ordinal}")
        return self._create(self.make_executor, StreamExecutor, ordinal)

    def _create(self, factory: Callable[..., Part], interface: type, ordinal: int = 0) -> Part:
        self.validate()
        try:
            part = _call(factory, self.options, ordinal)
        except BackendUnavailableError:
            raise
        except Exception as error:
            problem = f"cannot make its {interface.__name__}: {describe_exception(error)}"
            raise BackendError(f"backend {self.name!r} {problem}") from error
        self._check_class(type(part), interface)
        return part

    def _check_class(self, given: type, interface: type) -> None:
        subject = f"backend {self.name!r}: {given.__name__}"
        if not issubclass(given, interface):
            raise BackendError(f"{subject} must derive from xlapy.{interface.__name__}")
        missing = sorted(getattr(given, "__abstractmethods__", ()))
        if issubclass(given, Compiler):
            takes_programs = given.run_backend is not Compiler.run_backend
            if not takes_programs and not takes_whole_graphs(given):
                missing.append("run_backend (or compile)")
        if missing:
            raise BackendError(f"{subject} lacks {', '.join(missing)}")


def _call(factory: Callable[..., Part], options: Any, ordinal: int = 0) -> Part:
    positional, named = [], {}
    for parameter in inspect.signature(factory).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name == "ordinal":
            named["ordinal"] = ordinal
        elif parameter.name == "options" or parameter.default is parameter.empty:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(options)
            else:
                named[parameter.name] = options
    return factory(*positional, **named)
