import numpy as np
import pytest

from tests.support.mlir import through_mlir
from tests.support.texts import main_of, run_text, sample
from xlapy.errors import LimitError
from xlapy.importers.formats import parse
from xlapy.ir import ELEMENT_TYPES, ops
from xlapy.text.limits import MAX_NESTING, MAX_RANK
from xlapy.text.parser import parse_source
from xlapy.text.syntax import SourceError


def constant_module(literal, type_, trailer=""):
    return (
        f"func.func @main() -> tensor<{type_}> {{\n"
        f"  %0 = stablehlo.constant {literal} : tensor<{type_}>\n"
        f"  return %0 : tensor<{type_}>\n}}\n{trailer}"
    )


def constant(literal, type_, trailer=""):
    return run_text(constant_module(literal, type_, trailer))[0]


@pytest.mark.parametrize("generic", [False, True])
def test_each_syntax_that_mlir_prints_gives_the_same_graph(generic):
    text = sample("static")
    assert main_of(through_mlir(text, generic=generic)) == main_of(text)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  ", "\t").rstrip(),
        lambda text: text.replace("\n", ' // a comment with > and " and é\n'),
        lambda text: text.partition("\n")[2].replace("\n", " "),
    ],
    ids=["crlf", "bom", "tabs", "comments", "one line"],
)
def test_layout_does_not_matter(respell):
    assert main_of(respell(sample("static"))) == main_of(sample("static"))


def test_aliases_stand_for_types_and_attributes():
    text = """
    !vector = tensor<2xf32>
    #data = dense<[1.0, 2.0]> : !vector
    func.func @main() -> !vector {
      %0 = "stablehlo.constant"() {value = #data, map = affine_map<(d) -> (d)>} : () -> !vector
      return %0 : !vector
    }"""
    assert run_text(text)[0].tolist() == [1, 2]


def test_locations_name_inputs_and_nodes():
    model = parse(sample("static"), "m.mlir")
    assert [each.name for each in model.signature.inputs] == ["x", "start"]
    transpose = next(n for n in model.specialize().main.nodes if isinstance(n.op, ops.Transpose))
    assert str(transpose.location) == "m.mlir:15:5"


@pytest.mark.parametrize(
    ("literal", "type_", "expected"),
    [
        ("dense<[-128, 255, 0x7F]>", "3xi8", [-128, -1, 127]),
        ("dense<18446744073709551615>", "ui64", 2**64 - 1),
        ("dense<-9223372036854775808>", "i64", -(2**63)),
        ("dense<[-8, 7]>", "2xi4", [-8, 7]),
        ("dense<[true, false, 1, 0]>", "4xi1", [True, False, True, False]),
        ("dense<[0xFF800000, 1.5e1, 2.]>", "3xf32", [-np.inf, 15, 2]),
        ("dense<(1.0, 0x7F800000)>", "2xcomplex<f32>", [complex(1, np.inf)] * 2),
        ("dense<>", "2x0xf32", [[], []]),
        ("dense<[[], []]>", "2x0xf32", [[], []]),
        ('dense<"0x0000803F">', "3xf32", [1, 1, 1]),
        ('dense<"0x010E">', "2xi4", [1, -2]),
        ('dense<"0x000100">', "3xi1", [False, True, False]),
        ('dense<"0x0501">', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('dense<"0xFF">', "20xi1", [True] * 20),
        ('dense<"0xFF">', "i1", True),
    ],
)
def test_constants(literal, type_, expected):
    assert constant(literal, type_).tolist() == expected


@pytest.mark.parametrize("name", [x for x, each in ELEMENT_TYPES.items() if not each.is_complex])
def test_decimals_decode_as_in_mlir(name):
    element = ELEMENT_TYPES[name]
    if element.is_float:
        values = [f"{x:.9e}" for x in np.random.default_rng(0).uniform(0.01, 5.5, 120)]
    else:
        values = list(map(str, element.integer_range)) * 60
    text = constant_module(f"dense<[{', '.join(values)}]>", f"120x{name}")
    as_hex = through_mlir(text)
    assert '"0x' in as_hex
    assert main_of(as_hex) == main_of(text)


def test_a_splat_is_never_spread_in_memory():
    nodes = main_of(constant_module("dense<1.0>", "10000x10000xf32")).nodes
    assert [type(node.op) for node in nodes] == [ops.Constant, ops.BroadcastInDim]


def test_resources_follow_the_module():
    trailer = '{-# dialect_resources: {builtin: {"a b": "0x080000000100FEFF"}} #-}'
    assert constant('dense_resource<"a b">', "2xi16", trailer).tolist() == [1, -2]
    with pytest.raises(SourceError, match=r":2:3: .*no data for dense_resource<__elided__>"):
        constant("dense_resource<__elided__>", "2xi16")


@pytest.mark.parametrize(
    ("literal", "type_", "message"),
    [
        ("dense<[1, 2]>", "3xi32", "do not match i32"),
        ("dense<[[1], [2, 3]]>", "3x1xi32", "do not match"),
        ("dense<[1 2]>", "2xi32", "do not match"),
        ("dense<256>", "i8", "'256' is not a value of i8"),
        ("dense<-1>", "ui8", "'-1' is not a value of ui8"),
        ("dense<1.5>", "i32", "not a value of i32"),
        ("dense<nan>", "f32", "not a value of f32"),
        ("dense<0x1FFFF>", "f16", "not a value of f16"),
        ('dense<"0x0G">', "i8", "pairs of the digits"),
        ('dense<"0x010203">', "2xi16", "needs 4 bytes of data, but has 3"),
    ],
)
def test_bad_constants(literal, type_, message):
    with pytest.raises(SourceError, match=f"<text>:2:33: .*{message}"):
        constant(literal, type_)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%0 = stablehlo.add %a, %b : tensor<f32>", "2:26: %b is not defined"),
        ("%a = stablehlo.abs %a : tensor<f32>", "2:3: %a is defined twice"),
        ("%0 = stablehlo.abs %a#1 : tensor<f32>", "2:22: %a has only 1 result"),
        ("%0 = stablehlo.abs %a tensor<f32>", "2:25: expected ':', found 'tensor'"),
        ("%0 = stablehlo.abs %a : tensor<f64>", r"2:3: operand 0 .* f64\[\], but .* f32\[\]"),
        ("%0 = stablehlo.abs %a : tensor<float>", "2:34: unknown type 'float'"),
        ("%0:2 = stablehlo.abs %a : tensor<f32>", "2:3: stablehlo.abs has 1 result.*2 are named"),
        ("%0 = stablehlo.abs %a {a = #b} : tensor<f32>", "2:30: the alias #b is not defined"),
        ("%0 = stablehlo.abs %a {a = #x.y<(>} : tensor<f32>", "2:36: this '>' has no partner"),
        ("%0 = stablehlo.odd %a [1] : tensor<f32>", r"2:25: .*found '\[', in stablehlo.odd"),
        ("scf.for %i = %a to %a {}", "2:3: unknown op 'scf.for'"),
    ],
)
def test_errors_give_the_place_and_the_rule(line, message, line_end):
    lines = ["\ufefffunc.func @main(%a: tensor<f32>) {", f"  {line}", "  return", "}"]
    with pytest.raises(SourceError, match=f"^m.mlir:{message}"):
        parse_source(line_end.join(lines), "m.mlir")


DEEP = 10_000


@pytest.mark.parametrize(
    "text",
    [
        "#a = " + "[" * DEEP,
        "#a = " + "{a = " * DEEP,
        "!a = " + "tuple<" * DEEP,
        "!a = i1" + " !a = tuple<!a>" * DEEP,
        "!t0 = i1 " + " ".join(f"!t{i + 1} = tuple<!t{i}, !t{i}>" for i in range(30)),
        '"a.b"() ({' * DEEP,
        "module {" * DEEP,
        "{-# " + "a: {" * DEEP,
        f"!a = tensor<{'1x' * (MAX_RANK + 1)}f32>",
        "#a = dense<0.0> : tensor<1000000x1000000x1000000xf32>",
        "#a = dense<> : tensor<0x4611686018427387904x4611686018427387904xf32>",
    ],
    ids=lambda text: text[:24],
)
def test_limits(text):
    with pytest.raises(LimitError, match=r"^<text>:1:\d+: "):
        parse_source(text)


def test_nesting_up_to_the_limit_is_accepted():
    parse_source("#a = " + "[" * MAX_NESTING + "]" * MAX_NESTING)
    depth = MAX_NESTING - 1
    opening = '%r = "stablehlo.case"(%i) ({\n' * depth
    closing = "}) : (tensor<i32>) -> tensor<i32>\nstablehlo.return %r : tensor<i32>\n" * depth
    body = f"{opening}stablehlo.return %i : tensor<i32>\n{closing}"
    text = f"module {{ func.func @main(%i: tensor<i32>) -> tensor<i32> {{ {body} }} }}"
    assert run_text(text, np.int32(7)) == (7,)
