"""StableHLO's public test vectors, on the backends that ship with xlapy."""

import os
import random

import numpy as np
import pytest

import xlapy
from tests.support.gpu import CUDA_MODES
from tests.support.mlir import through_mlir
from tests.support.texts import FULL, corpus_root, main_of, specialize_for
from xlapy.ir import TensorType
from xlapy.ir.numerics import convert
from xlapy.text import print_module
from xlapy.text.parser import parse_source
from xlapy_conformance.corpus.cases import find_cases
from xlapy_conformance.corpus.programs import checked_program
from xlapy_conformance.corpus.running import Status, run_case
from xlapy_conformance.strategies import Case, assert_conforms

pytestmark = pytest.mark.integration

#: The only cases that may be left out for a reason other than those that `out_of_scope` names.
INTERPRETER_FEATURES = {"interpret/api_input_arguments", "interpret/probe:8"}


def sampled(find, count):
    """Parameters for a test. Without the vectors there is one, which skips or fails the test."""
    if "XLAPY_CORPUS" not in os.environ:
        return [None]
    cases = find(corpus_root())
    chosen = cases if FULL else random.Random(0).sample(cases, min(count, len(cases)))
    return [pytest.param(case, id=case.name) for case in chosen]


def polymorphic_cases(root):
    return find_cases(root / "testdata" / "dynamic")


@pytest.fixture(autouse=True)
def needs_the_vectors():
    corpus_root()


def out_of_scope(outcome):
    disabled = outcome.detail.startswith("upstream disables it")
    return disabled or outcome.case.name in INTERPRETER_FEATURES


@pytest.mark.parametrize("case", sampled(find_cases, 150))
@pytest.mark.parametrize("backend", ["reference", "cpu", *CUDA_MODES])
def test_case(backend, case):
    outcome = run_case(case, backend)
    left_out = outcome.status is Status.LEFT_OUT and out_of_scope(outcome)
    assert outcome.status is Status.PASSED or left_out, outcome


def parallel_cases(root):
    return [case for case in find_cases(root, "interpret/*") if "run_parallel" in case.text()]


@pytest.mark.parametrize("case", sampled(parallel_cases, 50))
@pytest.mark.parametrize("backend", ["reference", "cpu:devices=4"])
def test_case_of_several_processes(backend, case):
    outcome = run_case(case, backend)
    assert outcome.status is Status.PASSED, outcome


@pytest.mark.parametrize("case", sampled(find_cases, 50))
def test_case_on_the_npu(case):
    test_case("npu:devices=4", case)


@pytest.mark.parametrize("case", sampled(find_cases, 8))
def test_case_on_opencl(case):
    test_case("opencl", case)


@pytest.mark.parametrize("case", sampled(lambda root: find_cases(root, "testdata/*"), 100))
def test_case_prints_and_reads_back(case):
    function = checked_program(parse_source(case.text())).function
    text = print_module(function)
    through_mlir(text)
    assert main_of(text) == function


def test_every_polymorphic_program_parses():
    cases = polymorphic_cases(corpus_root())
    assert cases
    assert all(xlapy.parse(case.text()).signature.inputs for case in cases)


@pytest.mark.parametrize("case", sampled(polymorphic_cases, 30))
def test_polymorphic_program_runs_as_its_specialisation_does(case):
    model = xlapy.parse(case.text())
    arguments = tuple(arguments_for(model.signature, 12))
    outputs = xlapy.compile(model, "cpu", fallback=False)(*arguments)
    assert_conforms(
        Case(specialize_for(model, *arguments), arguments), list(map(np.asarray, outputs))
    )


def arguments_for(signature, size):
    """The leading scalars are the sizes. With one value for all, any open size can be it."""
    rng, arguments = np.random.default_rng(0), []
    for each in signature.inputs:
        is_size = each.type == TensorType((), np.int64) and not any(x.shape for x in arguments)
        shape = [size if extent is None else extent for extent in each.type.shape]
        values = np.array(size) if is_size else rng.integers(0, 3, shape)
        arguments.append(convert(values, each.type.element))
    return arguments
