"""NumPy's matrix product and Einstein sum."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from xlapy.importers.tracing.tensor import Tensor, broadcast_shapes, require, where
from xlapy.ir import ops


def matmul(a: Tensor, b: Tensor) -> Tensor:
    require(a.rank and b.rank, "it cannot multiply scalars")
    require(a.element == b.element, f"it cannot multiply {a.element} by {b.element}")
    if a.rank == 1 or b.rank <= 2:
        return a.op(ops.DotGeneral((), (), (a.rank - 1,), (max(b.rank - 2, 0),), a.element), b)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (each.broadcast_to(batch + each.shape[-2:]) for each in (a, b))
    return a.wrap(a.build.matmul(a.value, b.value))


def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Contracts from left to right, summing out each label as soon as nothing later needs it."""
    terms, output = _parse(equation, operands)
    element = operands[0].element
    sums_early = any({*term} - _others(terms, at, output) for at, term in enumerate(terms))
    if sums_early or len(operands) > 2:
        # A partial result may overflow a narrow float.
        operands = tuple(map(Tensor.widened, operands))
    sizes: dict[str, int] = {}
    for operand, term in zip(operands, terms):
        for label, size in zip(term, operand.shape):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
    prepared = [
        _simplified(
            x.broadcast_to([sizes[label] for label in term]), term, _others(terms, at, output)
        )
        for at, (x, term) in enumerate(zip(operands, terms))
    ]
    total, held = prepared[0]
    for at, (operand, term) in enumerate(prepared[1:], 1):
        needed = set(output).union(*terms[at + 1 :])
        batch = [label for label in held if label in term and label in needed]
        summed = [label for label in held if label in term and label not in needed]
        axes = [
            [side.index(label) for label in group]
            for group in (batch, summed)
            for side in (held, term)
        ]
        total = total.op(ops.DotGeneral(axes[0], axes[1], axes[2], axes[3], total.element), operand)
        held = batch + [label for label in held + term if label not in batch + summed]
    return total.transpose(*map(held.index, output)).to(element)


def _others(terms: Sequence[list[str]], position: int, output: list[str]) -> set[str]:
    return set(output).union(*terms[:position], *terms[position + 1 :])


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """One label per axis. The axes under an ellipsis are numbered from the right."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    problem = f"the equation {equation!r} does not fit the inputs"
    require(given.count(",") + 1 == len(operands), problem)

    def labels(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        require(all(label.isalpha() for label in before + after), problem)
        return [*before, *(map(str, range(-hidden, 0)) if dots else ()), *after]

    terms = [labels(term, x.rank + 3 - len(term)) for term, x in zip(given.split(","), operands)]
    require([len(term) for term in terms] == [operand.rank for operand in operands], problem)
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        result = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    output = labels(result, sum(not label.isalpha() for label in counts))
    require(len(set(output) & set(counts)) == len(output), problem)
    return terms, output


def _simplified(x: Tensor, term: list[str], needed: set[str]) -> tuple[Tensor, list[str]]:
    """Take the diagonal of repeated labels, and sum over those that appear nowhere else."""
    for axis, label in enumerate(term):
        if term.index(label) != axis:
            x = where(x.positions(axis).equals(x.positions(term.index(label))), x, 0)
    kept = [
        axis for axis, label in enumerate(term) if term.index(label) == axis and label in needed
    ]
    return x.sum(set(range(x.rank)) - set(kept), keep=False), [term[axis] for axis in kept]
