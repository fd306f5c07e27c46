import re

import numpy as np
import pytest

import xlapy
from tests.support.backends import host_backend
from tests.support.mlir import through_mlir
from tests.support.texts import sample
from xlapy.backend import Collectives, as_host, get_backend
from xlapy.ir import F32, U32, Builder, TensorType, TokenType, ops
from xlapy.runtime import compile_parallel
from xlapy.text import print_module
from xlapy_conformance.interface import PROPERTIES
from xlapy_conformance.interface.properties import Subject

VECTOR = TensorType((4,), F32)
ADD = Builder.trace([VECTOR.with_shape(())] * 2, Builder.add)
PAIR = {"replica_groups": [[0, 1]]}
INPUTS = [[np.arange(4, dtype=np.float32) + 10 * process] for process in range(3)]


def applying(op):
    return Builder.trace([VECTOR], lambda build, x: build.apply(op, x), "main")


def outputs(function, backend="cpu:devices=3", replicas=2):
    run = compile_parallel(function, backend, replicas=replicas)
    return [results[0].tolist() for results in run(*INPUTS[:replicas])]


BY_HAND = [
    (ops.AllReduce(ADD, **PAIR), [[10, 12, 14, 16]] * 2),
    (ops.AllGather(0, 2, replica_groups=[[1, 0]]), [[10, 11, 12, 13, 0, 1, 2, 3]] * 2),
    (ops.ReduceScatter(ADD, 0, 2, **PAIR), [[10, 12], [14, 16]]),
    (ops.AllToAll(0, 0, 2, **PAIR), [[0, 1, 10, 11], [2, 3, 12, 13]]),
    (ops.CollectivePermute([[0, 1]]), [[0, 0, 0, 0], [0, 1, 2, 3]]),
    (ops.CollectiveBroadcast(replica_groups=[[1]]), [[0, 0, 0, 0], [10, 11, 12, 13]]),
    (
        ops.AllReduce(ADD, replica_groups=[[0, 2], [1]], channel_id=1, use_global_device_ids=True),
        [[20, 22, 24, 26], [10, 11, 12, 13], [20, 22, 24, 26]],
    ),
]


@pytest.mark.parametrize(("op", "expected"), BY_HAND, ids=[op.name for op, _ in BY_HAND])
def test_a_collective_runs_and_prints(op, expected):
    assert outputs(applying(op), replicas=len(expected)) == expected
    text = print_module(applying(op))
    through_mlir(text)
    assert xlapy.parse(text).specialize().main == applying(op)


def test_a_lone_process_needs_one_launch():
    run = xlapy.compile(applying(ops.AllReduce(ADD)))
    assert run(*INPUTS[1])[0].tolist() == [10, 11, 12, 13]
    assert not run.report.host_steps


def test_each_process_knows_its_place():
    ids = Builder.trace([], lambda b: [b.apply(ops.ReplicaId()), b.apply(ops.PartitionId())])
    run = compile_parallel(ids, "cpu:devices=6", replicas=2, partitions=3)
    assert [tuple(map(int, each)) for each in run(*[[]] * 6)] == list(np.ndindex(2, 3))
    assert ids.result_types == (TensorType((), U32),) * 2


def receiver(build, x):
    return build.apply_all(ops.Recv(7, [VECTOR]), build.apply(ops.AfterAll()))[0]


def test_processes_that_can_never_meet_are_an_error():
    run = compile_parallel(
        [applying(ops.AllReduce(ADD)), Builder.trace([VECTOR], receiver)],
        replicas=2,
        devices=[0, 0],
    )
    with pytest.raises(xlapy.XlapyError, match=r"(?s)never all meet.*process 1 waits.*recv"):
        run(*INPUTS[:2])


def test_a_failure_in_one_process_ends_the_run_and_the_next_run_works():
    def check(x):
        if x[0] > 10:
            raise ValueError("too large")
        return x

    def body(build, x):
        return build.apply(ops.AllReduce(ADD), build.apply(ops.CustomCall("check", [VECTOR]), x))

    function = Builder.trace([VECTOR], body)
    run = compile_parallel(function, "cpu:devices=2", replicas=2, custom_calls={"check": check})
    with pytest.raises(xlapy.XlapyError, match="too large"):
        run(*INPUTS[::2])
    assert run(*INPUTS[:2])[1][0].tolist() == [10, 12, 14, 16]


def test_messages_print():
    def body(build, x, token):
        return build.apply_all(ops.Recv(2, [VECTOR]), build.apply(ops.Send(1), x, token))

    function = Builder.trace([VECTOR, TokenType()], body)
    through_mlir(print_module(function))
    assert xlapy.parse(print_module(function)).specialize().main == function


@pytest.mark.parametrize(
    ("op", "replicas", "message"),
    [
        (ops.AllReduce(ADD, **PAIR), 1, "names replica 1, but the run has 1 replica"),
        (ops.AllReduce(ADD, **PAIR), 3, "leave out some"),
        (ops.AllGather(0, 2), 3, "typed for groups of 2, but one has 3"),
        (ops.AllReduce(ADD), 4, "has 3 device"),
    ],
)
def test_a_run_that_does_not_fit_is_refused(op, replicas, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        compile_parallel(applying(op), "cpu:devices=3", replicas=replicas)


class WholeSums(Collectives):
    """Takes `AllReduce` itself, and always adds."""

    def supports(self, node):
        return type(node.op) is ops.AllReduce

    def run(self, node, group):
        if not self.supports(node):
            return super().run(node, group)
        total = sum(as_host(member.inputs[0]).view(node.type) for member in group)
        for member in group:
            as_host(member.outputs[0]).write(node.type, total)
        return None


class LostCopies(Collectives):
    def copy(self, stream, target, sender, source):
        if sender is stream.executor:
            super().copy(stream, target, sender, source)


def with_collectives(kind):
    return host_backend(record={"make_collectives": kind, "count_devices": lambda: 4})


def test_a_vendor_can_take_a_collective_whole():
    run = compile_parallel(applying(ops.AllReduce(ADD)), with_collectives(WholeSums), replicas=2)
    assert not run.report.placements
    assert run(*INPUTS[:2])[0][0].tolist() == [10, 12, 14, 16]


@pytest.mark.parametrize("name", ["collectives", "separate_devices", "donation"])
@pytest.mark.parametrize(
    "spec", ["reference", "npu:devices=4", "cuda:mode=emulate,emulated_devices=4"]
)
def test_the_kits_properties_hold(name, spec):
    PROPERTIES[name](Subject(get_backend(spec), "0", 12))


@pytest.mark.parametrize("kind", [LostCopies, WholeSums])
def test_the_kit_catches_a_broken_collective(kind):
    backend = with_collectives(kind)
    with pytest.raises(AssertionError, match="was wrong on process"):
        PROPERTIES["collectives"](Subject(backend, "0", 100))


def test_a_file_with_shard_map_takes_and_gives_whole_tensors():
    model = xlapy.parse(sample("shard_map"))
    run = compile_parallel(model, "cpu:devices=4", partitions=4)
    whole = np.arange(8, dtype=np.float32).reshape(2, 4)
    assert [results[0].tolist() for results in run(*[[whole]] * 4)] == [[[2, 4], [10, 12]]] * 4
    with pytest.raises(xlapy.XlapyError, match="give partitions=4"):
        xlapy.compile(model)


def test_damage_to_such_a_file_is_an_ordinary_error():
    text, random = sample("shard_map"), np.random.default_rng(0)
    tokens = re.findall(r"\w+|\W", text)
    spare = ["", "0", "-1", "7", "99999999999", '"z"', "[", "}", "<", "@other", "f64", "1.5"]
    refused = 0
    for _ in range(400):
        damaged = list(tokens)
        damaged[random.integers(len(tokens))] = random.choice(spare)
        try:
            compile_parallel(
                xlapy.parse("".join(damaged)), "reference", partitions=4, devices=[0] * 4
            )
        except xlapy.XlapyError:
            refused += 1
    assert refused > 200
