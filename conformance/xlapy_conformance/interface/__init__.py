"""Properties of the four interfaces. Each raises if the backend breaks its promise."""

from collections.abc import Callable

from xlapy_conformance.interface import (
    devices,
    execution,
    hidden,
    lengths,
    memory,
    sharing,
    streams,
)
from xlapy_conformance.interface.properties import Subject

PROPERTIES: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        memory.memory_operations,
        memory.alignment,
        memory.out_of_memory,
        memory.transfer_round_trip,
        memory.tuple_round_trip,
        streams.stream_operations,
        streams.events_across_streams,
        streams.sticky_errors,
        execution.inputs_unchanged,
        execution.repeatable_results,
        execution.no_leaks,
        execution.concurrent_calls,
        execution.concurrent_compiles,
        execution.launch_order_and_bounds,
        execution.serialisation,
        execution.load_step,
        execution.infeed_and_outfeed,
        execution.donation,
        hidden.run_time_checks,
        hidden.checks_end_loops,
        hidden.stopping,
        lengths.live_extents,
        sharing.dlpack,
        devices.collectives,
        devices.separate_devices,
    )
}
