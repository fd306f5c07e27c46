"""Every use that the device makes of PyTorch's experimental hook and of its private API."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from attrs import frozen
from torch._C._dynamo import eval_frame
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.utils import _python_dispatch, _pytree, backend_registration

from xlapy.errors import XlapyError

#: The first and the last series of releases that the device is tested with.
KNOWN_VERSIONS = ("2.13", "2.13")
NAME = "xlapy"

Op: TypeAlias = Any
leaves, map_leaves = _pytree.tree_leaves, _pytree.tree_map

_aten = torch.ops.aten
_Key, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
#: The CPU's kernels for views touch no data, so they serve any device.
_CPU = _Keys(_Key.CPU)
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_SET_STORAGE = _aten.set_.source_Storage_storage_offset
_storage_at = torch._C._construct_storage_from_data_pointer
#: Libraries find tied weights by their addresses, so each storage has its own, where no memory is.
_addresses = itertools.count()
_FIRST_ADDRESS, _ADDRESS_STEP = 1 << 62, (1 << 40) + (1 << 12)


def unknown_version() -> str:
    first, last, this = (
        [*map(int, x.split(".")[:2])] for x in (*KNOWN_VERSIONS, torch.__version__)
    )
    if first <= this <= last:
        return ""
    tested = " to ".join(dict.fromkeys(KNOWN_VERSIONS))
    return f"the xlapy device is tested with PyTorch {tested}, and this is {torch.__version__}"


@contextlib.contextmanager
def private_api() -> Iterator[None]:
    """On another version, a name that has moved or changed gives an error that says so."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, KeyError, RuntimeError) as error:
        if problem := unknown_version():
            raise XlapyError(f"{problem}, which differs: {error}") from error
        raise


def register_device(module: Any) -> None:
    """For the whole process, and for good. `module` becomes `torch.xlapy`."""
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise XlapyError(f"PyTorch has room for one device from outside, and {taken!r} has it")
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    # Autograd makes its device threads at the first backward pass, which may be past already.
    torch.autograd.set_multithreading_enabled(False)
    for name in _VIEWS:
        register(name, partial(getattr(_aten, name).default.redispatch, _CPU))
    register("is_set_to", partial(_aten.is_set_to.default.redispatch, _CPU))
    for stage in ("", "Autograd"):
        register("_has_compatible_shallow_copy_type", _can_take_data, stage)
    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # The hook cannot give an allocator for pinned memory, which uploads have no use for.
    _library("aten").impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    torch._C._accelerator_synchronizeDevice = module.synchronize
    torch._C._accelerator_isAllocatorInitialized = module.is_initialized
    torch._C._accelerator_emptyCache = module.empty_cache
    torch._C._accelerator_getDeviceStats = lambda _: {
        "allocated_bytes": {
            "all": {"current": module.memory_allocated(), "peak": module.max_memory_allocated()}
        }
    }


def _can_take_data(*pair: torch.Tensor) -> bool:
    """Otherwise `Module.to` makes new parameters, and so unties the weights that were tied."""
    return all(x.device.type in ("cpu", NAME) and x.layout == torch.strided for x in pair)


@cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would trace a kernel that eager code calls between two of its graphs."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def register(name: str, kernel: Callable[..., Any], stage: str = "") -> None:
    """The stage "Autocast" or "Autograd" takes the op before PyTorch's own has seen it."""
    _library("aten").impl(name, untraced(kernel), f"{stage}PrivateUse1")


def register_fallback(kernel: Callable[..., Any]) -> None:
    """`kernel(op, *args, **kwargs)` gets each op that has no other."""
    _library("_").fallback(untraced(kernel), "PrivateUse1")


def ops_with_kernel(key: str) -> dict[str, Op]:
    """The ATen ops, by names such as "add.Tensor", that have a kernel for this dispatch key."""
    found = {}
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, name = full_name.partition("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            found[name] = getattr(getattr(_aten, packet), overload or "default")
    return found


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(_Keys(_Key.AutocastPrivateUse1))  # type: ignore[no-any-return]


def has_decomposition(op: Op) -> bool:
    return op in torch._decomp.decomposition_table


@frozen
class Schema:
    #: Without its namespace and overload.
    name: str
    arguments: tuple[str, ...]
    #: The arguments that it writes to, and those of them that are `out=`.
    written: frozenset[str]
    outs: frozenset[str]
    #: The arguments that are sizes, and so may be open.
    sizes: frozenset[str]
    #: For each result, the argument that it is, or None if it is new.
    results: tuple[str | None, ...]
    gives_tensors: bool
    is_view: bool
    is_random: bool
    is_pointwise: bool


@cache
def schema_of(op: Op) -> Schema:
    arguments, results = op._schema.arguments, op._schema.returns
    written = [x for x in arguments if x.alias_info and x.alias_info.is_write]
    aliases = {frozenset(x.alias_info.before_set): x.name for x in written}
    return Schema(
        name=op.overloadpacket.__name__,
        arguments=tuple(x.name for x in arguments),
        written=frozenset(x.name for x in written),
        outs=frozenset(x.name for x in written if x.is_out),
        sizes=frozenset(x.name for x in arguments if "SymInt" in x.real_type.str()),
        results=tuple(
            x.alias_info and aliases.get(frozenset(x.alias_info.before_set)) for x in results
        ),
        gives_tensors=all("Tensor" in str(x.type) for x in results),
        is_view=op.is_view or torch.Tag.inplace_view in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags,
    )


def draws_noise(graph: torch.fx.GraphModule) -> bool:
    graphs = (x.graph for x in graph.modules() if isinstance(x, torch.fx.GraphModule))
    targets = (node.target for each in graphs for node in each.nodes)
    return any(isinstance(x, torch._ops.OpOverload) and schema_of(x).is_random for x in targets)


def new_tensor(dtype: torch.dtype, shape: Sequence[int], nbytes: int) -> tuple[Any, Any]:
    """A contiguous tensor on the device and its storage, with no data behind them."""
    tensor = torch._C._acc.create_empty_tensor(shape, dtype)
    storage = tensor.untyped_storage()
    set_storage_size(storage, nbytes)
    return tensor, storage


def set_storage_size(storage: torch.UntypedStorage, nbytes: int) -> None:
    address = _FIRST_ADDRESS + next(_addresses) * _ADDRESS_STEP % _FIRST_ADDRESS
    # A swap needs one of the two to be empty.
    for size in (0, nbytes) if storage.nbytes() else (nbytes,):
        storage._swap_data_ptr_(_storage_at(address, storage.device, size))


def set_view(
    tensor: Any, storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> None:
    """The storage must be large enough."""
    _SET_STORAGE.redispatch(_CPU, tensor, storage, offset, shape, strides)


def serve_storages(allocate: Callable[[int], Any]) -> None:
    """The hook has no allocator, so PyTorch would crash in `deepcopy` and in `torch.load`."""
    kind = torch.UntypedStorage
    make, resize, write, read = kind.__new__, kind.resize_, kind._write_file, kind._set_from_file

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != NAME:
            return make(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return make(cls, *args).to(device=device)
        return allocate(*args or [0])

    def resize_(storage: Any, nbytes: int) -> Any:
        (set_storage_size if storage.device.type == NAME else resize)(storage, nbytes)
        return storage

    # These two serve `pickle`, and would read the storage by its address.
    def write_file(storage: Any, *args: Any) -> Any:
        return write(storage.cpu() if storage.device.type == NAME else storage, *args)

    def read_file(storage: Any, *args: Any) -> Any:
        if storage.device.type != NAME:
            return read(storage, *args)
        return storage.copy_(read(kind(storage.nbytes()), *args))

    kind.__new__, kind.resize_ = staticmethod(new), resize_
    kind.new = lambda storage: kind(device=storage.device)
    kind._write_file, kind._set_from_file = write_file, read_file


def serve_generators() -> None:
    """The hook cannot make a generator. One of the CPU's serves, as it only gives seeds."""
    kind = torch.Generator

    class Maker(type(kind)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, kind)

    class Generator(kind, metaclass=Maker):  # type: ignore[misc,valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return kind("cpu" if torch.device(device).type == NAME else device)

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    torch.Generator = Generator


def print_from_host() -> None:
    """Choosing a format takes a dozen ops, which would be compiled for each shape."""
    spell = torch._tensor_str._tensor_str

    def spell_copy(tensor: Any, indent: int) -> Any:
        return spell(tensor.cpu() if tensor.device.type == NAME else tensor, indent)

    torch._tensor_str._tensor_str = spell_copy


#: The number of the backward pass that this thread is in, or -1.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """As in a new thread: outside any kernel, autocast, inference mode or mode of the user's."""
    included = _Keys(_Key.BackendSelect) | _Keys(_Key.ADInplaceOrView)
    excluded = _Keys(_Key.AutocastCPU) | _Keys(_Key.AutocastPrivateUse1)
    with (
        _python_dispatch._disable_current_modes(),
        torch._guards.tracing(None),  # Dynamo runs some real ops, as for an optimiser's state.
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._ForceDispatchKeyGuard(included, excluded),
    ):
        yield


class Fakes:
    """Makes tensors that have no data, as if on the CPU, whose sizes may be symbols."""

    def __init__(self, *, has_symbols: bool = False) -> None:
        self._shapes = symbolic_shapes.ShapeEnv() if has_symbols else None
        self.mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, shape_env=self._shapes)
        self.mode.cache_enabled = False  # That cache is global, and keeps every shape.
        self._names = itertools.count()

    def tensor(self, dtype: torch.dtype, shape: Sequence[Any], strides: Any = None) -> Any:
        with self.mode:
            if strides is None:
                return torch.empty(shape, dtype=dtype, device="cpu")
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    def symbol(self, example: int) -> Any:
        assert self._shapes
        source = torch._dynamo.source.ConstantSource(f"size{next(self._names)}")
        dynamic = symbolic_shapes.DimDynamic.DYNAMIC
        expression = self._shapes.create_symbol(example, source, dynamic, positive=example >= 0)
        return self._shapes.create_symintnode(expression, hint=example, source=source)

    def assumptions(self, symbols: Sequence[Any]) -> list[Any]:
        """What has been assumed of them, as SymPy's relations on their first spellings."""
        if not self._shapes:
            return []
        # PyTorch takes it for granted that a symbol is neither 0 nor 1.
        sizes = [x.node._expr >= 2 for x in symbols if isinstance(x, torch.SymInt)]
        return [*sizes, *(guard.expr for guard in self._shapes.guards)]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """With no log of the errors, which the caller reports."""
        log = logging.getLogger(fake_tensor.__name__)
        was_disabled, log.disabled = log.disabled, True
        try:
            with self.mode:
                yield
        finally:
            log.disabled = was_disabled


def first_spelling(size: Any) -> Any:
    """The expression of a SymInt, before PyTorch replaced any symbol by another."""
    return size.node._expr


def is_about_data(error: Exception) -> bool:
    """Whether a fake op failed because its results' sizes follow from values."""
    return isinstance(error, fake_tensor.DynamicOutputShapeException)
