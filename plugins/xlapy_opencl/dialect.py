"""How OpenCL C spells what the SDK's renderer writes."""

from xlapy.codegen import Dialect, Vectors
from xlapy.ir import F16, F32, F64, ElementType, Op, integer_type, ops

_INTEGERS = {
    integer_type(bits, signed=signed): name if signed else f"u{name}"
    for bits, name in {8: "char", 16: "short", 32: "int", 64: "long"}.items()
    for signed in (True, False)
}
#: Only those that the specification makes exact, and `sqrt`. The SDK has formulas for the rest.
_ON_FLOATS = {ops.Abs: "fabs", ops.Sqrt: "sqrt", ops.Floor: "floor", ops.RoundNearestEven: "rint"}
_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#if __clang_major__ >= 11 && (defined(__x86_64__) || defined(__aarch64__))
#define LIKELY(test, probability) __builtin_expect_with_probability(test, 1, probability)
#else
#define LIKELY(test, probability) (test)
#endif
"""
_KERNEL = """__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void {name}({parameters}) {\n{body}\n}"""
# A packed structure is an access of a whole vector, at exactly the alignment that is known.
_ACCESS = (
    "(({space} struct __attribute__((packed, aligned({alignment}))) { {type} all; } *)"
    "({memory} + {index}))->all"
)
# The specification leaves open which local numbers make a subgroup, so count by subgroups.
_BY_SUBGROUPS = "get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id()"


def opencl_c(*, fp16: bool, fp64: bool, fma: bool, subgroups: bool) -> Dialect:
    floats = {F32: "float", F64: "double"} if fp64 else {F32: "float"}
    functions: dict[tuple[Op | type[Op], ElementType], str] = {
        (op, element): f"{name}({{0}})" for op, name in _ON_FLOATS.items() for element in floats
    }
    if fp16:
        functions[ops.Convert(F32), F16] = "convert_float{count}(as_half{count}({0}))"
        functions[ops.Convert(F16), F32] = "as_ushort{count}(convert_half{count}_rte({0}))"
    # With no instruction for it, `fma` would be emulated slowly.
    multiply_add = dict.fromkeys(floats if fma else (), "fma({0}, {1}, {2})")
    used = [name for name, is_used in (("cl_khr_fp16", fp16), ("cl_khr_fp64", fp64)) if is_used]
    return Dialect(
        prelude=_PRELUDE + "".join(f"#pragma OPENCL EXTENSION {x} : enable\n" for x in used),
        types=_INTEGERS | floats,
        kernel=_KERNEL,
        parameter="__global char *buffer{number}, ulong offset{number}",
        operand="buffer{number} + offset{number}",
        task="get_group_id(0)",
        thread=_BY_SUBGROUPS if subgroups else "get_local_id(0)",
        barrier="barrier(CLK_LOCAL_MEM_FENCE)",
        exchange="sub_group_shuffle_xor({0}, {distance}u)",
        global_space="__global",
        local_space="__local",
        local="{space} {type} {name}[{size}] __attribute__((aligned({alignment})))",
        load="{memory}[{index}]",
        store="{memory}[{index}] = {0}",
        loop_test="LIKELY({0}, {probability})",
        bitcast="as_{type}({0})",
        functions=functions,
        multiply_add=multiply_add,
        vectors=Vectors(
            lanes=16,
            type="{scalar}{count}",
            declare=None,
            build="({type})({lanes})",
            splat="({type})({0})",
            lane="{0}.s{hex}",
            convert="convert_{type}({0})",
            bitcast="as_{type}({0})",
            shuffle=None,
            select="{0} ? {1} : {2}",
            load=_ACCESS,
            store=f"{_ACCESS} = {{0}}",
            functions=functions,
            multiply_add=multiply_add,
        ),
    )
