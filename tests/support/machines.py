"""Backends for any described machine, which check its limits and interpret each routine."""

import math

import numpy as np
from attrs import evolve

import xlapy
from xlapy.backend import as_host, get_backend
from xlapy.codegen import JitCompiler, Target
from xlapy.codegen.products import unit_for
from xlapy.codegen.target import with_byte_units
from xlapy.instructions import Compute, Copy, Start, interpret, walk, walk_steps
from xlapy.ir import BF16, F16, TensorType, element_type, ops
from xlapy.kernels import (
    GridMachine,
    Machine,
    Memory,
    TileTable,
    describe,
    find_contraction,
    has_kernel,
    interpret_kernel,
    interpret_routine,
    print_kernel,
    schedule_grid,
    schedule_within,
    tile_work,
)
from xlapy.kernels.routine import Exchange, Load, Set, Store, all_statements
from xlapy.passes import fuse, split_reductions
from xlapy_npu.compiler import NpuCompiler
from xlapy_npu.machine import Config


class Interpreted(xlapy.Executable):
    def __init__(self, program, run_kernel):
        self.program, self.run_kernel = program, run_kernel

    def execute_async(self, stream, buffers):
        arrays = [as_host(buffer).bytes for buffer in buffers]
        stream.enqueue(lambda: interpret(self.program, arrays, self.compute))

    def compute(self, op, inputs, outputs):
        fresh = [not any(np.may_share_memory(out, x) for x in inputs) for out in outputs]
        unwritten = [len(inputs) + number for number in np.flatnonzero(fresh)]
        for kernel in describe(op, [TensorType.of(x) for x in inputs]):
            self.run_kernel(kernel, [*inputs, *outputs], unwritten)


def memories(arrays, alignment):
    return [Memory(element_type(x.dtype), x.size, max(alignment, x.itemsize)) for x in arrays]


class KernelsCompiler(xlapy.Compiler):
    """A code generator that declares every real type, f16 and bf16 among them."""

    def supports(self, node):
        return not any(each.is_complex for each in node.elements) and has_kernel(node)

    def run_passes(self, function, options):
        return fuse(function)

    def run_backend(self, program):
        return Interpreted(program, self.run_kernel)

    def run_kernel(self, kernel, arrays, unwritten):
        assert print_kernel(kernel).count("  write ") == len(kernel.writes)
        interpret_kernel(kernel, arrays, unwritten=unwritten)


class VectorCompiler(KernelsCompiler):
    def __init__(self, machine, local_bytes=None):
        self.machine, self.local_bytes = machine, local_bytes
        self.cpu = JitCompiler(Target("x86_64-unknown-linux-gnu", machine=machine))

    def supports(self, node):
        return super().supports(node) or self.cpu.supports(node)

    def run_passes(self, function, options):
        return self.cpu.run_passes(function, options)

    def run_kernel(self, kernel, arrays, unwritten):
        machine = self.machine
        routine = schedule_within(kernel, memories(arrays, 1), machine, self.local_bytes)
        assert routine.threads == 1
        if find_contraction(kernel) and routine.local_memories:
            sums = {x.variable for x in all_statements(routine.body) if isinstance(x, Set)}
            assert len(sums) <= max(machine.vector_registers - 2, 1)
        interpret_routine(routine, arrays, unwritten=unwritten)


def check_grid_limits(routine, machine):
    assert routine.threads <= machine.block_threads
    assert routine.local_offsets()[1] <= machine.shared_bytes
    for each in all_statements(routine.body):
        assert not isinstance(each, Exchange) or each.distance < machine.subgroup_threads
        if isinstance(each, Load | Store) and each.address.offset.lanes == 1:
            data = each.result if isinstance(each, Load) else each.value
            lanes = machine.access_bytes // data.element.itemsize
            assert data.lanes <= max(lanes, 4 if machine.access_bytes >= 16 else 1)


class GridCompiler(KernelsCompiler):
    def __init__(self, machine):
        self.machine = machine

    def supports(self, node):
        return super().supports(node) or unit_for(node, self.machine.matrix_units) is not None

    def run_passes(self, function, options):
        return fuse(split_reductions(function, self.machine.busy_threads // 4))

    def run_kernel(self, kernel, arrays, unwritten):
        routine = schedule_grid(kernel, memories(arrays, self.machine.access_bytes), self.machine)
        check_grid_limits(routine, self.machine)
        interpret_routine(routine, arrays, unwritten=unwritten)


class TileCompiler(NpuCompiler):
    """The npu's simulator runs the tiles. It faults on a race and on a place out of bounds."""

    def __init__(self, machine):
        self.machine, self.config = machine, Config()

    def supports(self, node):
        """Unlike the npu's own compiler, it leaves narrow sums for the kernels to widen."""
        is_sum = isinstance(node.op, ops.DotGeneral | ops.Convolution | ops.Reduce)
        if (
            is_sum
            and node.elements == {BF16}
            and isinstance(getattr(node.op, "combiner", ops.Add()), ops.Add)
        ):
            return has_kernel(node)
        return F16 not in node.elements and super().supports(node)

    def _tile(self, program):
        machine, table = self.machine, TileTable(self.machine)
        work = (each for each in walk(program.body) if isinstance(each, Compute | Copy))
        for tiled in (tiled for each in work for tiled in table.kernels(each)):
            assert tiled.memory.size <= machine.local_bytes
            places = (place for own in tiled.memory.places.values() for place in own)
            assert all(place.offset % machine.alignment == 0 for place in places)
            for job in (x.work for x in walk_steps(tiled.steps) if isinstance(x, Start)):
                if isinstance(job, tile_work.Drain):
                    assert math.prod(size.high for size in job.shape) <= machine.accumulators
                if isinstance(job, tile_work.Product):
                    assert job.lhs.element in machine.products
        return table


def backend_for(machine, **options):
    """With no machine, one that interprets the kernels themselves."""
    if machine is None:
        return xlapy.Backend(name="kernels", api_version=1, make_compiler=KernelsCompiler)
    if isinstance(machine, Machine | GridMachine):
        kind = VectorCompiler if isinstance(machine, Machine) else GridCompiler
        return xlapy.Backend(
            name="described", api_version=1, make_compiler=lambda: kind(machine, **options)
        )
    return evolve(get_backend("npu"), make_compiler=lambda *_: TileCompiler(machine))


def run_on(machine, function, inputs, **options):
    run = xlapy.compile(function, backend_for(machine, **options), fallback=False, poison=True)
    return [np.asarray(each) for each in run(*inputs)]


def vector_machine(rng):
    machine = Machine(
        vector_bytes=rng.choice([0, 1, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256]),
        vector_registers=rng.choice([0, 3, 4, 7, 8, 16, 31, 64]),
        l1_bytes=rng.choice([0, 3, 100, 1 << 10, 24 << 10, 1 << 20]),
        l2_bytes=rng.choice([0, 64, 1000, 4 << 10, 20 << 10, 1.25 * 2**20]),
        threads=rng.choice([1, 2, 3, 7, 96]),
        multiplies_bytes=rng.random() < 0.5,
        narrow_indices=rng.random() < 0.5,
    )
    return with_byte_units(machine)
