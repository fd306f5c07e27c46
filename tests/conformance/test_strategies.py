import random
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

from xlapy.errors import XlapyError
from xlapy.ir import ELEMENT_TYPES, F32, I8, U8, Op, evaluate, ops, verify
from xlapy_conformance.encoding import decode_case, encode_case
from xlapy_conformance.strategies import OP_NAMES, assert_conforms, op_cases, programs, tensors
from xlapy_conformance.strategies.choices import Choices, SeededChoices
from xlapy_conformance.strategies.draft import Extent
from xlapy_conformance.strategies.generators import RECIPES, USUAL_ELEMENTS, op_case, program_case
from xlapy_conformance.strategies.values import Fill, make_tensor, special_values

ELEMENTS = list(ELEMENT_TYPES.values())
quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def cases_of(name, count, element=None):
    recipe = RECIPES[name]
    for seed in range(count):
        chosen = element or random.Random(seed).choice(list(filter(recipe.takes, ELEMENTS)))
        yield op_case(recipe, chosen, ELEMENTS, Extent.LONG, SeededChoices(f"{name} {seed}"))


def test_every_op_has_a_recipe_or_is_checked_elsewhere():
    kinds = [kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, Op)]
    concrete = {kind.name for kind in kinds if not set(kind.__subclasses__()) & set(kinds)}
    in_other_recipes = {"constant", "placeholder", "get_tuple_element", "named_composite"}
    in_interface_properties = {"after_all", "infeed", "outfeed", "check", "mask", "live"}
    in_interface_properties |= {kind.name for kind in kinds if issubclass(kind, ops.Collective)}
    done_by_the_runtime = {"replica_id", "partition_id", "send", "recv", "shard", "unshard"}
    done_by_the_runtime |= {"host_cast", "host_slice", "host_join", "fresh_seed", "raise_failure"}
    never_in_a_model = {"fusion", "reinterpret", "compare_as", "select_nonzero"}
    without_a_meaning = {"custom_call"}
    excused = in_other_recipes | in_interface_properties | never_in_a_model | without_a_meaning
    assert concrete - excused - done_by_the_runtime <= set(OP_NAMES)


@pytest.mark.parametrize("name", OP_NAMES)
def test_op_cases_are_valid_and_the_reference_conforms(name):
    for case in cases_of(name, 2 if RECIPES[name].elementwise else 8):
        verify(case.function)
        assert name == "composite" or name in {node.op.name for node in case.function.nodes}
        assert_conforms(case, evaluate(case.function, case.arguments))


def test_cases_reach_the_awkward_shapes_and_index_types():
    cases = list(cases_of("gather", 80, F32))
    gathers = [case.function.results[0].node for case in cases]
    sizes = {size for node in gathers for size in node.operands[0].shape}
    assert 0 in sizes and max(sizes) > 4096 and sizes & {15, 17, 31, 33, 63, 65}
    assert {I8, U8} <= {node.operands[1].element for node in gathers}
    assert {0, 1, 2} <= {len(case.arguments) for case in cases}
    assert any(node.op.operand_batching_dims for node in gathers)


def test_edge_values_meet_in_every_pairing():
    a, b = (make_tensor((4099,), F32, Fill.EDGES, 0, position).view("u4") for position in (0, 1))
    special = special_values(F32).view("u4").tolist()
    assert {(x, y) for x in special for y in special} <= set(zip(a.tolist(), b.tolist()))


def test_any_list_of_numbers_replays_as_a_valid_program():
    generate = partial(program_case, list(RECIPES.values()), USUAL_ELEMENTS, 8, Extent.TILED)
    for seed in range(40):
        recorded = SeededChoices(seed)
        case = generate(recorded)
        assert generate(Choices(recorded.made)).function == case.function
        verify(
            generate(
                Choices(random.Random(seed).sample(recorded.made, len(recorded.made)))
            ).function
        )


@quick
@given(programs())
def test_programs_survive_the_trip_to_the_worker(case):
    decoded = decode_case(encode_case(case))
    assert_conforms(case, evaluate(decoded.function, decoded.arguments))


@quick
@given(tensors(I8, (2, 3)))
def test_tensors_have_the_type_asked_for(array):
    assert (array.dtype, array.shape) == (np.int8, (2, 3))


def test_an_impossible_strategy_is_refused():
    with pytest.raises(XlapyError, match="no op is called 'plus'"):
        op_cases("plus")
    with pytest.raises(XlapyError, match="takes none"):
        op_cases("sqrt", [I8])
