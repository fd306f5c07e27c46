"""Takes apart a kernel whose points must run in order: a scatter or a scan."""

from __future__ import annotations

from xlapy.kernels.kernel import Kernel, Read
from xlapy.kernels.space import Span


def split_at_order(span: Span) -> tuple[Span, Span, Span]:
    """The free runs before the first ordered one, the runs to step through, and a free row."""
    first = next(number for number, run in enumerate(span.runs) if run[0].ordered)
    end = len(span.runs) - (not span.runs[-1][0].ordered)
    return Span(span.runs[:first]), Span(span.runs[first:end]), Span(span.runs[end:])


def carried_read(kernel: Kernel, span: Span) -> Read | None:
    """The kernel's only read of its output, if that gives what the step before has written."""
    reads = [each for each in kernel.expressions if isinstance(each, Read) and each.after]
    steps = split_at_order(span)[1]
    if len(reads) != 1 or len(kernel.writes) != 1 or len(steps.axes) != 1:
        return None
    (read,), (write,), stride = reads, kernel.writes, steps.stride(kernel.writes[0])
    return read if stride and not write.guard and read.offset + stride == write.offset else None
