"""Backends that a vendor could write on `xlapy.kernels` and `xlapy.codegen` of release 0.1."""

import ctypes
from functools import partial

from xlapy.backend import Backend, Capabilities, Executable, as_host
from xlapy.codegen import (
    ENTRY,
    Arithmetic,
    Body,
    Habits,
    JitCompiler,
    JitExecutable,
    KernelCompiler,
    LoadedObject,
    Pointer,
    Target,
    Term,
    compile_object,
    host_grid_module,
    host_target,
    prepare_products,
    render_program,
    render_routine,
)
from xlapy.instructions import Compute, Copy, Start, walk, walk_steps
from xlapy.ir import F32, I32, ops
from xlapy.kernels import (
    GridMachine,
    Lane,
    Machine,
    RoutineTable,
    Scope,
    Span,
    TileMachine,
    TileTable,
    Writer,
    each_point,
    find_contraction,
    fold_in_order,
    schedule_grid,
    schedule_vectors,
    tile_work,
)
from xlapy.kernels.kernel import Read

MACHINE = Machine(vector_bytes=16, vector_registers=16, l1_bytes=32 << 10, l2_bytes=256 << 10)


def target():
    host = host_target()
    return Target(host.triple, host.cpu, host.features, MACHINE)


def pointers_to(addresses):
    return (ctypes.c_void_p * len(addresses))(*addresses)


class OldExecutable(JitExecutable):
    def launcher(self):
        return None, None


class OldJitCompiler(JitCompiler):
    executable_type = OldExecutable

    def __init__(self):
        super().__init__(target())

    def supports(self, node):
        return not isinstance(node.op, ops.While | ops.Case) and super().supports(node)


class NarrowCompiler(OldJitCompiler):
    def supports(self, node):
        return isinstance(node.op, ops.Add)


def own_schedule(kernel, operands):
    """Dense elementwise work in vectors of four, and the shared schedule for products."""
    if find_contraction(kernel):
        return schedule_vectors(kernel, operands, MACHINE)
    writer = Writer(operands, tasks=1)
    scope, span = Scope(writer, fold_in_order), Span.of(kernel.axes, kernel.expressions)
    accesses = [each for each in kernel.expressions if isinstance(each, Read)] + [*kernel.writes]
    dense = span.runs and not kernel.reductions and all(span.inner.stride(x) == 1 for x in accesses)
    if dense and span.inner.extent % 4 == 0:
        for row in each_point(scope, span.outer):
            with writer.loop(span.inner.extent // 4) as step:
                row.bind(span.inner.at(step * 4 + Lane(4).index)).write(kernel.writes)
    else:
        for point in each_point(scope, span):
            point.write(kernel.writes)
    return writer.finish()


class OwnArithmetic(Arithmetic):
    def calculate(self, op, *operands):
        if isinstance(op, ops.Maximum) and operands[0].element == F32:
            return self.intrinsic("maximum", *operands)
        return super().calculate(op, *operands)


class WholeProgram(Executable):
    scratch_size = 0

    def __init__(self, program):
        table = RoutineTable(own_schedule)
        rendered = render_program(program, target(), OwnArithmetic, table, habits=Habits.of(target()))
        self.program, self.scratch_size = program, rendered.scratch_size
        self.code = LoadedObject(compile_object(rendered.ir, target()), [ENTRY])

    def execute_async(self, stream, buffers):
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(self.code.address(ENTRY))
        stream.enqueue(lambda: entry(pointers_to([as_host(x).address for x in buffers]), None, None))


class OwnScheduleCompiler(KernelCompiler):
    def run_passes(self, function, options):
        return super().run_passes(prepare_products(function, target(), options), options)

    def run_backend(self, program):
        return WholeProgram(program)


class KernelByKernel(Executable):
    """Each routine is `name(ptr operands, i32 tasks or task, i32 threads)`."""

    def __init__(self, program, schedule, render, launch):
        table = RoutineTable(schedule)
        work = [each for each in walk(program.body) if isinstance(each, Compute | Copy)]
        self.launches = [launch for each in work for launch in table.launches(each)]
        image = compile_object(render(table.routines), target(), coroutines=True)
        self.program, self.code, self.launch = program, LoadedObject(image, [*table.routines]), launch

    def execute_async(self, stream, buffers):
        stream.enqueue(lambda: self.run(buffers))

    def run(self, buffers):
        program, (*given, scratch) = self.program, [as_host(x).address for x in buffers]
        places = {buffer: scratch + offset for buffer, offset in program.arena.offsets.items()}
        places.update(zip((*program.inputs, *program.outputs, *program.constants), given))
        kind = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
        for each in self.launches:
            views = [each.views[number] for number in each.routine.used_operands()]
            operands = pointers_to([places[view.buffer] + view.offset for view in views])
            self.launch(kind(self.code.address(each.name)), operands, each.routine)


def vector_module(routines):
    declarations, functions = {}, []
    for name, routine in routines.items():
        body, pointers = Body(declarations), {}
        for slot, number in enumerate(routine.used_operands()):
            place = body.assign(f"getelementptr ptr, ptr %operands, i64 {slot}")
            pointers[routine.operands[number]] = Pointer(body.assign(f"load ptr, ptr {place}"))
        for memory in routine.local_memories:
            size = memory.size * memory.element.itemsize
            pointers[memory] = Pointer(body.assign(f"alloca i8, i64 {size}, align 64"))
        render_routine(routine, Arithmetic(body), pointers, Term("%task", I32), habits=Habits.of(target()))
        header = f"define i32 @{name}(ptr %operands, i32 %task, i32 %unused)"
        functions.append(f"{header} {{\n{body}\n  ret i32 0\n}}\n")
    return "\n".join((*functions, *declarations.values()))


class StraightLineCompiler(KernelCompiler):
    def supports(self, node):
        return not isinstance(node.op, ops.While | ops.Case) and super().supports(node)


class VectorCompiler(StraightLineCompiler):
    def run_backend(self, program):
        def launch(function, operands, routine):
            for task in range(routine.tasks):
                function(operands, task, 1)

        return KernelByKernel(program, partial(schedule_vectors, machine=MACHINE), vector_module, launch)


class GridCompiler(StraightLineCompiler):
    def run_backend(self, program):
        def launch(function, operands, routine):
            function(operands, routine.tasks, routine.threads)

        schedule = partial(schedule_grid, machine=GridMachine(block_threads=64))
        return KernelByKernel(program, schedule, host_grid_module, launch)


def tiled_work(program):
    """What a device with a scratchpad would be told: (engine, mnemonic, element) for each step."""
    machine = TileMachine(
        local_bytes=64 << 10, alignment=32, bandwidth=64, latency=100, burst=64, lanes=32, array=16,
        accumulators=4096, products={F32: (F32, 4)},
    )
    table = TileTable(machine)
    for instruction in walk(program.body):
        for kernel in table.kernels(instruction) if isinstance(instruction, Compute | Copy) else ():
            assert kernel.memory.size <= machine.local_bytes
            for step in walk_steps(kernel.steps):
                match step.work if isinstance(step, Start) else None:
                    case tile_work.Load(target=tile_work.Region(element=element), source=tile_work.Remote()):
                        yield step.engine, "load", element
                    case tile_work.Store(target=tile_work.Remote(), source=source):
                        yield step.engine, "store", source.element
                    case tile_work.Product(lhs=lhs):
                        yield step.engine, "product", lhs.element
                    case tile_work.Drain(target=region):
                        yield step.engine, "drain", region.element
                    case tile_work.Map(op=op, target=region):
                        yield step.engine, op.name, region.element


def xlapy_backend():
    return Backend(name="old_kernels", api_version=1, version="1.0", make_compiler=OldJitCompiler)


def narrow_backend():
    limits = Capabilities(max_rank=2, max_dimension=4096)
    return Backend(name="narrow", api_version=1, version="1.0", make_compiler=NarrowCompiler, capabilities=limits)


def backend_of(compiler):
    return Backend(name="old", api_version=1, make_compiler=compiler)
