"""The immutable graph: values, nodes, functions and modules."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from attrs import field, frozen

from xlapy.errors import XlapyError
from xlapy.ir.op import Op, admit_op_class
from xlapy.ir.types import ElementType, TensorType, Type


@frozen
class Location:
    """Where a node came from: a place in a text file, or a named node of another format."""

    file: str
    line: int = 0
    column: int = 0
    name: str = ""
    #: Set by the compiler on a node that only run-time checks need. Rewrites hand it on.
    is_for_checks: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        numbers = [each for each in (self.line, self.column) if each and self.line]
        place = ":".join(map(str, [self.file, *numbers]))
        return f"{place} ({self.name})" if self.name else place


@frozen(eq=False, repr=False)
class Value:
    """One result of a node. Each exists once, so values compare by identity."""

    node: Node
    index: int
    any_type: Type

    @property
    def type(self) -> TensorType:
        """The type of a tensor value. Use `any_type` where it may be a token or a tuple."""
        if not isinstance(self.any_type, TensorType):
            raise XlapyError(f"expected a tensor, but {self.node.op.name} gives {self.any_type}")
        return self.any_type

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.operands

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def element(self) -> ElementType:
        return self.type.element

    def __repr__(self) -> str:
        return f"<{self.node.op.name}#{self.index}: {self.any_type}>"


@frozen(eq=False, repr=False)
class Node:
    """An op applied to operands. Making one runs the type rule, so none is ill-typed."""

    op: Op
    operands: tuple[Value, ...] = ()
    location: Location | None = None
    results: tuple[Value, ...] = field(init=False)

    def __attrs_post_init__(self) -> None:
        kind: type = type(self.op)
        admit_op_class(kind)
        types = self.op.infer([operand.any_type for operand in self.operands])
        results = tuple([Value(self, index, type_) for index, type_ in enumerate(types)])
        object.__setattr__(self, "results", results)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def type(self) -> TensorType:
        """The type of the first result."""
        return self.results[0].type

    @property
    def operand_types(self) -> tuple[Type, ...]:
        return tuple(operand.any_type for operand in self.operands)

    @property
    def result_types(self) -> tuple[Type, ...]:
        return tuple(result.any_type for result in self.results)

    @property
    def elements(self) -> set[ElementType]:
        """The element types of all tensor operands and results."""
        types = (*self.operand_types, *self.result_types)
        return {type_.element for type_ in types if isinstance(type_, TensorType)}

    def __repr__(self) -> str:
        operands = ", ".join(map(str, self.operand_types))
        return f"{self.op.name}({operands}) -> {', '.join(map(str, self.result_types))}"


def copy_node(node: Node, operands: tuple[Value, ...], location: Location | None) -> Node:
    """`node` on other operands. Passes mostly do this, so unchanged types skip the type rule."""
    for new, old in zip(operands, node.operands, strict=True):
        if new.any_type is not old.any_type and new.any_type != old.any_type:
            return Node(node.op, operands, location)
    copy, assign = object.__new__(Node), object.__setattr__
    assign(copy, "op", node.op)
    assign(copy, "operands", operands)
    assign(copy, "location", location)
    assign(copy, "results", tuple([Value(copy, x.index, x.any_type) for x in node.results]))
    return copy


@frozen(eq=False, repr=False)
class Function:
    """A closed graph. `nodes` is in execution order and leaves out the parameters.

    Functions compare by structure; names and locations do not count.
    """

    name: str
    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @property
    def parameter_types(self) -> tuple[Type, ...]:
        return tuple(parameter.any_type for parameter in self.parameters)

    @property
    def result_types(self) -> tuple[Type, ...]:
        return tuple(result.any_type for result in self.results)

    @cached_property
    def has_effects(self) -> bool:
        return any(node.op.has_effects for node in self.nodes)

    @cached_property
    def depth(self) -> int:
        """How deeply regions and calls nest inside it."""
        return 1 + max((region.depth for region in self._regions), default=0)

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once per use. Being returned is not a use."""
        users: dict[Value, list[Node]] = {parameter: [] for parameter in self.parameters}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
            for result in node.results:
                users[result] = []
        return users

    def walk(self) -> Iterator[Node]:
        """Every node, including those in regions and callees, each function visited once."""
        pending, seen = [self], {id(self)}
        while pending:
            function = pending.pop()
            yield from function.nodes
            for region in function._regions:
                if id(region) not in seen:
                    seen.add(id(region))
                    pending.append(region)

    @cached_property
    def _regions(self) -> tuple[Function, ...]:
        return tuple([region for node in self.nodes for region in node.op.regions])

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        numbers = {parameter: number for number, parameter in enumerate(self.parameters)}
        steps = []
        for node in self.nodes:
            steps.append((node.op, *[numbers[operand] for operand in node.operands]))
            for result in node.results:
                numbers[result] = len(numbers)
        return self.parameter_types, tuple(steps), tuple(numbers[value] for value in self.results)

    @cached_property
    def _structure_hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._structure_hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Function) or hash(self) != hash(other):
            return False
        return self._structure == other._structure

    def __repr__(self) -> str:
        return f"@{self.name}"


@frozen
class Module:
    """A whole program. Callees are reached through the calls in `main`."""

    main: Function
    name: str = field(default="", eq=False)
    #: One for each result of `main`, or none at all.
    output_names: tuple[str, ...] = field(default=(), eq=False)
