"""Traces a whole model: its inputs, its body, and the place of any error."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.trace import NeedsValueError
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import Function, Type
from xlapy.passes import eliminate_dead_code
from xlapy.passes.proving import drop_proven_checks


def trace_model(
    filename: str,
    types: Sequence[Type],
    names: Sequence[str],
    body: Callable[[Tracer, list[Tensor]], Sequence[Tensor]],
) -> Function:
    build = Tracer()
    values = list(map(build.parameter, types, names))
    build.frame.inputs = {value: index for index, value in enumerate(values)}
    with placed(filename):
        results = body(build, [Tensor(build, value) for value in values])
    function = build.finish(*[result.value for result in results])
    is_static = not build.frame.trace.symbols.atoms
    return eliminate_dead_code(drop_proven_checks(function) if is_static else function)


@contextmanager
def placed(filename: str) -> Iterator[None]:
    """Put the file, and the nodes that an error passed through, into its message."""
    try:
        yield
    except NeedsValueError:
        raise
    except XlapyError as error:
        places = list(dict.fromkeys(getattr(error, "__notes__", ())))
        kind = next(x for x in (UnsupportedError, LimitError, XlapyError) if isinstance(error, x))
        raise kind("\n  ".join([f"{filename}: {error}", *places])) from error.__cause__
