"""A plugin whose backend `faulty:fault=NAME` is right in every way but one."""

import os

import numpy as np
from attrs import evolve, field, frozen

from tests.support import faults_in_kernels as wrong
from tests.support import reported_faults as reported
from xlapy.backend import (
    Backend,
    Capabilities,
    Compiler,
    DenseTransferManager,
    Deviation,
    Executable,
    HostMemoryExecutor,
    OutOfMemoryError,
    WorkerEvent,
    WorkerStream,
    as_host,
    hookimpl,
    interpret,
)
from xlapy.ir import TensorType, ops


class NumpyExecutable(Executable):
    def __init__(self, program, kernel):
        self.program, self.kernel = program, kernel

    def execute_async(self, stream, buffers):
        stream.enqueue(lambda: self.launch(buffers))

    def launch(self, buffers):
        def kernel(op, *given):
            result = self.kernel(op, *given)
            if result is NotImplemented:  # Leave the output, if it is the only one, as it is.
                type_ = op.result_type(*map(TensorType.of, given))
                return as_host(buffers[len(self.program.inputs)]).view(type_)
            return op.compute(given) if result is None else result

        interpret(self.program, buffers, kernel)


class StaleOutput(NumpyExecutable):
    """Takes the first input's size for proof that nothing has changed."""

    remembered = None

    def launch(self, buffers):
        outputs = buffers[len(self.program.inputs) :][: len(self.program.outputs)]
        if self.remembered is None:
            super().launch(buffers)
            self.remembered = [as_host(buffer).bytes.copy() for buffer in outputs]
        for buffer, contents in zip(outputs, self.remembered):
            as_host(buffer).bytes[: contents.size] = contents


class WritesWholeVectors(NumpyExecutable):
    def launch(self, buffers):
        super().launch(buffers)
        size = self.program.outputs[0].type.nbytes
        as_host(buffers[len(self.program.inputs)]).bytes[size : size + -size % 32] = 0


class IgnoresItsStream(NumpyExecutable):
    def execute_async(self, stream, buffers):
        self.launch(buffers)


class LeaksWorkspace(NumpyExecutable):
    def execute_async(self, stream, buffers):
        stream.executor.allocate(16)
        super().execute_async(stream, buffers)


class EarlyEvents(WorkerStream):
    def record_event(self):
        event = WorkerEvent()
        event.complete(self._error)
        return event


class ForgetsErrors(WorkerStream):
    def synchronize(self):
        try:
            super().synchronize()
        finally:
            self._error = None


class NeverWaits(WorkerStream):
    def wait_event(self, event):
        pass


def with_streams(kind):
    class Executor(HostMemoryExecutor):
        def create_stream(self):
            stream = kind(self)
            self._worker_streams.add(stream)
            return stream

    return Executor


class MisalignsSmallBuffers(HostMemoryExecutor):
    def allocate(self, size):
        whole = super().allocate(size + 8)
        skip = 8 if size < 64 else 0
        part = whole.bytes[skip : skip + size]
        return evolve(whole, handle=part, size=size, address=whole.address + skip)

    def deallocate(self, buffer):
        super().deallocate(evolve(buffer, size=buffer.size + 8))


class RaisesMemoryError(HostMemoryExecutor):
    def allocate(self, size):
        try:
            return super().allocate(size)
        except OutOfMemoryError:
            raise MemoryError from None


class CopiesWholeWords(HostMemoryExecutor):
    def copy_on_device(self, target, source):
        self.copy_to_device(target, as_host(source).bytes[: source.size // 4 * 4])


class UploadsMatricesTransposed(DenseTransferManager):
    def to_device(self, executor, array, buffer):
        super().to_device(executor, array.T if array.ndim == 2 else array, buffer)


class ComputesOnTransposedLayout(UploadsMatricesTransposed):
    """Round trips are right, but the kernels still take matrices to be row-major."""

    def from_device(self, executor, buffer, type_):
        if type_.rank != 2:
            return super().from_device(executor, buffer, type_)
        return np.array(
            super().from_device(executor, buffer, type_.with_shape(type_.shape[::-1])).T
        )


@frozen
class Fault:
    #: Matches the ids of the `quick` checks that ought to find it.
    found_by: str
    outcome: str = "wrong"
    standard: str = "spec"
    kernel: object = lambda op, *given: None
    rewrite: object = None
    executable: type = NumpyExecutable
    executor: type = HostMemoryExecutor
    transfers: type = DenseTransferManager
    accepts: object = lambda node: True
    capabilities: Capabilities = field(factory=Capabilities)


def in_kernel(kernel, op, *verdict):
    return kernel.__name__, Fault(rf"op\[{op}-", *verdict, kernel=kernel)


def in_rewrite(rewrite, found_by):
    return rewrite.__name__, Fault(found_by, rewrite=rewrite)


def in_interface(name, outcome="wrong", **parts):
    return Fault(rf"interface\[{name}", outcome, "interface", **parts)


FAULTS = dict(
    [
        in_kernel(wrong.long_max_drops_nan, "reduce"),
        in_kernel(wrong.division_by_zero_gives_zero, "divide", "wrong", "xla"),
        in_kernel(wrong.division_overflow_traps, "divide", "crashed"),
        in_kernel(wrong.remainder_follows_divisor, "remainder"),
        in_kernel(wrong.empty_dot_writes_nothing, "dot_general"),
        in_kernel(wrong.negative_padding_comes_first, "pad"),
        in_kernel(wrong.gather_wraps_indices, "gather"),
        in_kernel(wrong.narrow_index_is_signed, "gather"),
        in_kernel(wrong.shift_is_modulo_width, "shift_right_arithmetic", "wrong", "xla"),
        in_kernel(wrong.dot_accumulates_in_bf16, "dot_general", "wrong", "xla|spec"),
        in_kernel(wrong.conversion_does_not_saturate, "convert", "wrong", "xla"),
        in_kernel(wrong.dot_drops_tail_of_tile, "dot_general"),
        in_kernel(wrong.add_botches_last_of_tail, "add"),
        in_kernel(wrong.transpose_takes_inverse, "transpose"),
        in_kernel(wrong.exponential_is_30_ulp_off, "exponential"),
        in_kernel(wrong.maximum_ignores_zero_sign, "maximum"),
        in_kernel(wrong.ties_round_away, "round_nearest_even"),
        in_kernel(wrong.unsigned_compares_as_signed, "compare"),
        in_kernel(wrong.sort_is_unstable, "sort"),
        in_kernel(wrong.scatter_loses_duplicates, "scatter"),
        in_kernel(wrong.convolution_ignores_reversal, "convolution"),
        in_kernel(wrong.pooling_pads_with_zero, "reduce_window"),
        in_kernel(wrong.subnormals_are_flushed, "multiply"),
        in_kernel(wrong.negate_clobbers_input, "negate"),
        in_kernel(wrong.reverse_hangs_on_long_axis, "reverse", "hung"),
        in_kernel(wrong.softmax_keeps_stale_total, "softmax"),
        in_kernel(wrong.long_softmax_is_3_percent_off, "softmax"),
        in_kernel(wrong.full_tiles_round_factors, "dot_general"),
        in_kernel(wrong.attention_window_is_one_short, "attention"),
        in_kernel(wrong.attention_weighs_unseen_values, "attention"),
        in_kernel(wrong.attention_forgets_to_rescale, "attention"),
        in_rewrite(wrong.nan_test_is_removed, "idiom"),
        in_rewrite(wrong.times_zero_is_zero, "idiom"),
        in_rewrite(wrong.log_cancels_exp, "idiom"),
        in_rewrite(wrong.update_reads_what_it_wrote, "idiom"),
        in_rewrite(wrong.fused_subtract_swaps_operands, r"pair\[subtract"),
        in_rewrite(wrong.loop_bound_is_exclusive, r"op\[while"),
        in_kernel(reported.argmax_takes_last_tie, "reduce"),
        in_kernel(reported.window_starts_from_zero, "reduce_window"),
        in_kernel(reported.round_is_llvm_round, "round_nearest_even"),
        in_rewrite(reported.trip_count_rounds_down, r"op\[while"),
        in_rewrite(reported.nested_slices_clamp_once, r"idiom\[nested"),
        in_rewrite(reported.crop_joins_window_padding, r"idiom\[padded"),
        in_rewrite(reported.zero_pad_joins_max_pool, r"idiom\[padded"),
        in_rewrite(reported.conversion_to_bool_skips_truncation, r"idiom\[conversion"),
        in_rewrite(reported.scale_misses_bias, r"idiom\[epilogue"),
    ],
    unindexed_scatter=Fault(r"idiom\[empty", kernel=reported.unindexed_scatter_keeps_last),
    split_depth=Fault(r"idiom\[split", kernel=wrong.dot_skips_tail_of_split_depth),
    transposed_layout=Fault(r"op\[slice-", transfers=ComputesOnTransposedLayout),
    transposed_upload=in_interface("transfer", transfers=UploadsMatricesTransposed),
    stale_output=in_interface("repeatable", executable=StaleOutput),
    overrun=in_interface("launch", executable=WritesWholeVectors),
    launch_jumps_the_queue=in_interface("launch", executable=IgnoresItsStream),
    leak=in_interface("no_leaks", executable=LeaksWorkspace),
    early_event=in_interface("events", executor=with_streams(EarlyEvents)),
    ignored_wait=in_interface("events", executor=with_streams(NeverWaits)),
    forgotten_error=in_interface("sticky", executor=with_streams(ForgetsErrors)),
    misaligned=in_interface("alignment", executor=MisalignsSmallBuffers),
    wrong_out_of_memory=in_interface("out_of", "crashed", executor=RaisesMemoryError),
    short_device_copy=in_interface("memory_op", executor=CopiesWholeWords),
)
# These are not wrong, or not subtly.
OTHERS = {
    "none": Fault(""),
    "declared_flushing": Fault(
        "",
        kernel=wrong.subnormals_are_flushed,
        capabilities=Capabilities(deviations=[Deviation("flushes_subnormals", "<no> hardware")]),
    ),
    "declared_accuracy": Fault(
        "",
        kernel=wrong.exponential_is_30_ulp_off,
        capabilities=Capabilities(deviations=[Deviation("accuracy", ops=["exponential"], ulps=70)]),
    ),
    "runs_nothing": Fault("", accepts=lambda node: False),
    "partial": Fault("", accepts=lambda node: not isinstance(node.op, ops.Sqrt | ops.Negate)),
    "dies_on_opening": Fault("", executor=lambda: os.abort()),
}


@frozen
class Options:
    fault: str = "none"

    @property
    def chosen(self):
        return (FAULTS | OTHERS)[self.fault]


@frozen
class FaultyCompiler(Compiler):
    fault: Fault

    def supports(self, node):
        return not isinstance(node.op, ops.Call | ops.CustomCall) and self.fault.accepts(node)

    def patterns(self):
        return [self.fault.rewrite] if self.fault.rewrite else []

    def run_backend(self, program):
        return self.fault.executable(program, self.fault.kernel)


class FaultyBackend(Backend):
    def with_options(self, text):
        chosen = super().with_options(text)
        return evolve(chosen, capabilities=chosen.options.chosen.capabilities)


@hookimpl
def xlapy_backend():
    return FaultyBackend(
        name="faulty",
        api_version=1,
        options=Options,
        make_compiler=lambda options: FaultyCompiler(options.chosen),
        make_executor=lambda options: options.chosen.executor(),
        make_transfer_manager=lambda options: options.chosen.transfers(),
    )
