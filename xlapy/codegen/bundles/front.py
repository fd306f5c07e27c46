"""The C behind a bundle's interface: `front.c.in`, with a table of the programs and their sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xlapy.codegen.bundles.c_text import braces, fill, string
from xlapy.codegen.bundles.codes import ERRORS, random_state_step
from xlapy.codegen.bundles.layout import Layout, PlacedProgram, Port
from xlapy.ir import TensorType, formulas
from xlapy.ir.formulas import Formula

#: As `formulas.OPERATIONS`: a quotient rounds down, and a divisor of zero gives zero.
OPERATIONS_IN_C = {
    "floordiv": "!b ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "mod": "!b ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
}
_NO_PORT = "{0, 0, {0}, {0}, 0}"


def front(layout: Layout, checksum: Sequence[int], borrows: bool) -> str:
    name, first = layout.name, layout.first
    slots = (f"{name.upper()}_SLOT_{key.upper()} = {at}" for key, at in first._asdict().items())
    counts = {
        "input": len(layout.inputs),
        "output": len(layout.outputs),
        "state": len(layout.states),
        "length": first.measures - first.lengths,
        "measure": first.status - first.measures,
        "atom": max(len(_atoms(each)) for each in layout.programs),
    }
    return fill(
        __package__,
        "front.c.in",
        name,
        slot_numbers=",\n       ".join(slots),
        tables="\n".join(_tables(layout, checksum)),
        borrows=int(borrows),
        program_count=len(layout.programs),
        error_count=len(ERRORS),
        error_messages="{\n    " + ",\n    ".join(map(string, ("success", *ERRORS.values()))) + "}",
        **{f"{key}_room": max(count, 1) for key, count in counts.items()},
    )


def _tables(layout: Layout, checksum: Sequence[int]) -> Iterator[str]:
    prefix, programs = f"{layout.name}_front", layout.programs
    sums = braces(f"UINT64_C({each:#x})" for each in checksum)
    step = braces(f"{each:#x}u" for each in random_state_step(programs[-1].source.hidden))
    yield f"static const uint64_t {prefix}_checksum[] = {sums};"
    yield f"static const uint32_t {prefix}_random_step[] = {step};\n"
    for label, ports, states in (
        ("inputs", layout.inputs, list(layout.states)),
        ("outputs", layout.outputs, list(layout.states.values())),
    ):
        values = (_value(x, states.index(at) if at in states else -1) for at, x in enumerate(ports))
        listed = ",\n  ".join(values) or "{0, -1, {0}}"
        yield f"static const {prefix}_value {prefix}_{label}[] = {{\n  {listed}}};\n"
    for operation in sorted({step[0] for each in programs for _, step in each.extents.steps}):
        signature = f"static int64_t {prefix}_{operation}(int64_t a, int64_t b)"
        yield f"{signature} {{\n  return {OPERATIONS_IN_C[operation]};\n}}\n"
    tensor, too_small = f"{layout.name}_bundle_tensor", f"{layout.name.upper()}_ERROR_CAPACITY"
    for number, each in enumerate(programs):
        codes = braces((0, *(code or too_small for code in each.codes)))
        parameters = f"const {tensor} *in, {tensor} *out, {prefix}_call *call"
        body = "".join(f"  {line}\n" for line in _binding(each, prefix))
        yield f"static const int {prefix}_codes_{number}[] = {codes};"
        yield f"static int {prefix}_bind_{number}({parameters}) {{\n{body}}}\n"
    listed = ",\n  ".join(_program(each, prefix, number) for number, each in enumerate(programs))
    yield f"static const {prefix}_program {prefix}_programs[] = {{\n  {listed}}};\n"


def _value(port: Port, state: int) -> str:
    return braces((port.element.itemsize, state, braces(port.shape)))


def _program(program: PlacedProgram, prefix: str, number: int) -> str:
    extents, inputs, outputs = program.extents, [], []
    for at, (slot, type_) in enumerate(zip(program.input_slots, program.inputs)):
        is_open = [(at, axis) in extents.places for axis in range(type_.rank)]
        overwriter = next((x for x, donor in program.source.aliases.items() if donor == at), None)
        survives = overwriter is None or extents.appends.get(at) == overwriter
        inputs.append(_port(slot, type_, is_open, survives))
    for at, (slot, type_) in enumerate(zip(program.output_slots, program.outputs)):
        outputs.append(_port(slot, type_, [at in extents.shapes] * type_.rank, True))
    counts = len(extents.lengths), len(extents.measures), len(program.codes)
    tensors = (f"\n   {braces(each, _NO_PORT)}" for each in (inputs, outputs))
    return braces((f"{prefix}_bind_{number}", *counts, f"{prefix}_codes_{number}", *tensors))


def _port(slot: int, type_: TensorType, is_open: Sequence[bool], survives: bool) -> str:
    least = (0 if varies else size for size, varies in zip(type_.shape, is_open))
    return braces((slot, type_.rank, braces(least), braces(type_.shape), int(survives)))


def _atoms(program: PlacedProgram) -> dict[int, str]:
    """How each symbol, and each atom that follows from symbols, is spelt."""
    extents = program.extents
    numbers = *extents.places.values(), *extents.measures.values(), *dict(extents.steps)
    return {number: f"n[{at}]" for at, number in enumerate(dict.fromkeys(numbers))}


def _binding(program: PlacedProgram, prefix: str) -> Iterator[str]:
    """`Extents.bind` as C. A second call, after the launch, adds what follows from data."""
    extents, atoms, known = program.extents, _atoms(program), set[int]()
    steps, guards = list(extents.steps), list(extents.guards)
    sizes = {f"out[{x}].shape[{y}]": z for x, s in extents.shapes.items() for y, z in enumerate(s)}

    def is_known(*needed: Formula) -> bool:
        return all(known.issuperset(formulas.atoms_of(each)) for each in needed)

    def spell(formula: Formula) -> str:
        products = (
            " * ".join([*[str(scale)] * (scale != 1 or not term), *map(atoms.__getitem__, term)])
            for term, scale in formula
        )
        return " + ".join(products).replace("+ -1 * ", "- ").replace("+ -", "- ") or "0"

    def follow() -> Iterator[str]:
        for number, (operation, left, right) in steps:
            if number not in known and is_known(left, right):
                known.add(number)
                yield f"{atoms[number]} = {prefix}_{operation}({spell(left)}, {spell(right)});"
        for formula, relation in [each for each in guards if is_known(each[0])]:
            guards.remove((formula, relation))
            yield f"if (!({spell(formula)} {relation} 0)) return 0;"
        for place in [place for place, formula in sizes.items() if is_known(formula)]:
            yield f"{place} = {spell(sizes.pop(place))};"

    yield "int64_t *n = call->atoms;"
    yield "(void)in, (void)out, (void)n;"
    for (index, axis), symbol in sorted(extents.places.items()):
        size, atom = f"in[{index}].shape[{axis}]", atoms[symbol]
        yield f"if ({size} != {atom}) return 0;" if symbol in known else f"{atom} = {size};"
        known.add(symbol)
    yield from follow()
    for at, formula in enumerate(extents.lengths):
        yield f"call->lengths[{at}] = (int32_t)({spell(formula)});"
    if extents.measures:
        yield "if (!call->is_measured) return 1;"
        measured = program.source.function.results[len(program.outputs) :]
        for at, (symbol, value) in enumerate(zip(extents.measures.values(), measured)):
            member = f"{'i' if value.element.is_signed else 'u'}{8 * value.element.itemsize}"
            yield f"{atoms[symbol]} = (int64_t)call->measures[{at}].{member};"
            known.add(symbol)
        yield from follow()
    yield "return 1;"
