"""A model with open dimensions compiles for a few capacities, and gives exact results."""

import threading
import warnings

import numpy as np
import pytest

import xlapy
from tests.support.backends import all_but, remote_backend
from tests.support.every_backend import every_backend  # noqa: F401
from xlapy.ir import F32, I8, I32, Builder, QuantizedType, ops
from xlapy.runtime.capacities import PATIENCE
from xlapy.runtime.device import DeletedArrayError


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def centred():
    build = Builder()
    x = build.input(["batch", "length"], F32, "x")
    mean = build.divide(build.reduce_sum(x, 1), x.shape[1])
    return build.module(build.subtract(x, build.broadcast_in_dim(mean, x.shape, [0])))


def decoder():
    """One step with a cache: the new rows are appended, and all rows are weighted by a mask."""
    build = Builder()
    past, new = build.input(["past", 8], F32, "past"), build.input(["new", 8], F32, "new")
    mask = build.input(["total"], F32, "mask")
    present = build.concatenate([past, new], 0)
    return build.module(build.matmul(mask, present), present)


def step(run, past, new):
    total, present = run(past, new, np.ones(len(past) + len(new), np.float32))
    expected = np.concatenate([np.asarray(past), new])
    np.testing.assert_array_equal(np.asarray(total), expected.sum(0), strict=True)
    np.testing.assert_array_equal(np.asarray(present), expected, strict=True)
    return present


def test_many_shapes_take_few_compiles(backend):
    run = xlapy.compile(centred(), backend, poison=0xFF)
    for at, length in enumerate(range(6, 129, 8)):
        x = numbers(1 + at % 4, length)
        np.testing.assert_allclose(run(x)[0], x - x.mean(1, keepdims=True), atol=1e-2, strict=True)
    assert run.compilations <= (2 if backend == "cpu" else 5)


def test_the_first_shape_is_exact_and_so_is_an_axis_that_never_varies():
    run = xlapy.compile(centred(), "reference")
    run(numbers(3, 5))
    assert run.report.inputs == ("f32[3,5]",)
    run(numbers(3, 6))
    assert run.report.inputs == ("f32[3,16]",)
    run(numbers(3, 5))
    assert (run.report.inputs, run.compilations) == (("f32[3,5]",), 2)


def test_exact_shapes_compiles_for_each_and_does_not_warn():
    run = xlapy.compile(centred(), "reference", exact_shapes=True)
    with warnings.catch_warnings(action="error"):
        for length in (2, 3, 4, 5, 4):
            run(numbers(1, length))
    assert (run.compilations, run.report.inputs) == (4, ("f32[1,4]",))


def test_a_program_that_stays_far_too_large_is_joined_by_a_closer_one():
    run = xlapy.compile(centred(), "reference")
    for length in (900, 1000, *[10 + at % 5 for at in range(2 * PATIENCE + 1)]):
        run(numbers(1, length))
    assert (run.compilations, run.report.inputs) == (3, ("f32[1,16]",))


def test_a_call_does_not_fail_because_a_closer_program_does():
    def refuse_small(function, options):
        if function.parameters[0].shape[1] < 100:
            raise xlapy.XlapyError("too small")
        return function

    run = xlapy.compile(centred(), remote_backend(run_passes=refuse_small), fallback=False)
    for length in (900, 1000, *[8] * (2 * PATIENCE + 1)):
        assert not np.asarray(run(np.ones((1, length), np.float32))[0]).any()
    assert run.compilations == 2


def test_padding_never_makes_a_large_tensor_many_times_larger():
    build = Builder()
    x = build.input(["n"], F32)
    cube = build.broadcast_in_dim(x, x.shape * 3, [0])
    run = xlapy.compile(build.module(build.reduce_sum(cube, (1, 2))), "cpu")
    for n in (2, 260):
        assert run(np.ones(n, np.float32))[0].tolist() == [n * n] * n
    assert 260 < int(run.report.inputs[0].strip("f]").partition("[")[2]) <= 260 * 4 ** (1 / 3)


def test_an_op_that_needs_the_number_specialises_on_that_axis_alone_and_warns_once():
    build = Builder(location=xlapy.ir.Location("model", name="spectrum"))
    x = build.convert(build.input(["batch", "length"], F32), xlapy.ir.C64)
    run = xlapy.compile(build.module(build.apply(ops.Fft("FFT", (x.shape[1],)), x)), "reference")
    with pytest.warns(
        UserWarning, match=r"keeps compiling: model \(spectrum\) needs length"
    ) as seen:
        for shape in ((2, 3), (3, 4), (4, 4), (2, 4), (3, 5), (3, 6), (3, 7)):
            given = numbers(*shape)
            np.testing.assert_allclose(run(given)[0], np.fft.fft(given), atol=1e-4)
    assert (len(seen), run.compilations, run.report.inputs) == (1, 5, ("f32[4,7]",))
    assert "model (spectrum) needs length as a number" in str(run.report)


def test_a_backend_that_declines_masks_gets_exact_shapes():
    backend = remote_backend(all_but(ops.Iota, ops.Compare, ops.Select, ops.Fusion))
    run = xlapy.compile(centred(), backend, fallback=False)
    for length in (2, 4):
        assert run(np.arange(length, dtype=np.float32)[None])[0][0, 0] == (1 - length) / 2
    assert run.report.inputs == ("f32[1,4]",) and "which padding needs" in str(run.report)


def test_capacities_that_do_not_fit_the_device_give_way_to_the_exact_shape():
    build = Builder()
    model = build.module(build.negate(build.input(["n"], F32)))
    run = xlapy.compile(model, remote_backend(memory_bytes=6000))
    for n in (2, 600):
        assert run(np.ones(n, np.float32))[0].tolist() == [-1] * n
    assert run.report.inputs == ("f32[600]",) and "do not fit the device" in str(run.report)


def test_related_sizes_that_disagree_are_both_named():
    run = xlapy.compile(decoder(), "reference")
    with pytest.raises(xlapy.XlapyError, match=r"disagree: total is 7, but past \+ new is 6"):
        run(numbers(5, 8), numbers(1, 8), numbers(7))


def test_a_cache_grows_on_every_backend(backend):
    run, past = xlapy.compile(decoder(), backend, poison=0xFF), numbers(0, 8)
    for seed, count in enumerate((5, *[1] * 14)):
        past = step(run, past, numbers(count, 8, seed=seed))
    assert run.compilations <= 3


def test_a_cache_stays_on_the_device_and_is_updated_in_place():
    run, past = xlapy.compile(decoder(), remote_backend()), numbers(5, 8)
    for seed in range(3):
        past = step(run, past, numbers(1, 8, seed=seed))
    before, buffer = run.report.counters, past.buffer
    past = run(past, numbers(1, 8), np.ones(9, np.float32))[1]
    after = run.report.counters
    assert past.buffer is buffer and past.shape == (9, 8)
    assert after["downloads"] == before["downloads"]
    # The new row, the mask and two lengths.
    assert after["uploads"] - before["uploads"] == 4


@pytest.mark.parametrize("name", ["cpu", "npu"])
def test_every_earlier_state_stays_good_when_a_search_branches(name):
    run, states = xlapy.compile(decoder(), name), [numbers(2, 8)]
    copies = [states[0].copy()]
    for seed, parent in enumerate((0, 1, 2, 2, 3, 1, 4, 4)):
        states.append(step(run, states[parent], numbers(1, 8, seed=seed)))
        copies.append(np.array(states[-1]))
    for state, copy in zip(states, copies, strict=True):
        np.testing.assert_array_equal(np.asarray(state), copy)


def test_threads_that_continue_one_state_do_not_share_its_room():
    run, past = xlapy.compile(decoder(), "cpu"), numbers(2, 8)
    for seed in range(3):
        past = step(run, past, numbers(1, 8, seed=seed))
    results, start = {}, threading.Barrier(6)

    def extend(seed):
        start.wait()
        results[seed] = run(past, numbers(1, 8, seed=seed), np.ones(6, np.float32))[1]

    threads = [threading.Thread(target=extend, args=(seed,)) for seed in range(6)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for seed in range(6):
        np.testing.assert_array_equal(results[seed], [*past, *numbers(1, 8, seed=seed)])


def test_a_donated_state_with_an_open_size_is_used_up_and_keeps_its_memory():
    build = Builder()
    run = xlapy.compile(build.module(build.add(build.input(["n"], F32), 1)), "cpu", donate=[0])
    run(numbers(2))
    (first,) = run(np.zeros(3, np.float32))
    buffer, (second,) = first.buffer, run(first)
    assert second.buffer is buffer and second.tolist() == [2, 2, 2]
    with pytest.raises(DeletedArrayError):
        run(first)


def test_a_padded_result_is_an_ordinary_input_of_any_other_model():
    run, fixed = xlapy.compile(centred(), "npu"), Builder()
    run(numbers(1, 2))
    (padded,) = run(np.float32([[1, 2, 3]]))
    negate = xlapy.compile(fixed.module(fixed.negate(fixed.input([1, 3], F32))), "npu")
    assert negate(padded)[0].tolist() == negate(padded.copy())[0].tolist() == [[1, 0, -1]]


def test_padding_fails_no_check_and_a_real_element_still_does():
    build = Builder()
    x = build.input(["n"], I32)
    build.apply_all(ops.Check("it must be positive"), build.compare("GT", x, 0), x)
    run = xlapy.compile(build.module(x), "cpu", buckets={"n": [8]}, poison=0xFF)
    assert run([1, 2])[0].tolist() == [1, 2]
    with pytest.raises(xlapy.CheckError, match="but got -7"):
        run([1, -7, 3])


def test_a_quantized_layer_stays_one_when_its_input_is_masked():
    build, order = Builder(), (0, 1, 2)
    coarse, fine = QuantizedType(I8, F32, [0.5], [3]), QuantizedType(I8, F32, [0.25], [0])
    x = build.apply(ops.UniformDequantize(coarse), build.input([1, 1, "n"], I8))
    kernel = build.apply(ops.UniformDequantize(fine), build.constant([[[4, 4, 4]]], I8))
    op = ops.Convolution([1], [1], [1], [1], [1], [0], order, order, order, 1, 1, F32)
    y = build.apply(ops.UniformQuantize(coarse), build.apply(op, x, kernel))
    run = xlapy.compile(build.module(y), remote_backend(), buckets={"n": [8]}, poison=True)
    assert run(np.int8([[[4, 5, 6]]]))[0].tolist() == [[[6, 9, 8]]]
    assert "convolution" not in run.report.placements[0].ops


def test_an_open_size_is_no_python_number():
    x = Builder().input(["batch", 4], F32)
    assert str(x.type) == "f32[batch,4]" and str(x.type.size // 2 + 1) == "2 * batch + 1"
    with pytest.raises(xlapy.XlapyError, match="the size batch is open"):
        range(x.shape[0])


def test_what_a_builder_assumed_of_a_size_is_checked():
    build = Builder()
    x = build.input([None], F32, "x")
    run = xlapy.compile(build.module(build.slice_axis(x, 0, 0, 3)), "reference")
    assert run(np.float32([1, 2, 3, 4]))[0].tolist() == [1, 2, 3]
    with pytest.raises(xlapy.XlapyError, match=r"built for x:0 >= 3, but x:0 is 2"):
        run(numbers(2))


def test_a_model_of_lower_precision_leaves_the_state_that_it_continues_as_it_was():
    new, ones = np.full((1, 8), 1 / 3, np.float32), np.ones(3, np.float32)
    options = {"buckets": {"past": [8], "new": [2], "total": [10]}, "lazy": True}
    past = xlapy.compile(decoder(), "cpu", **options)(new, new, ones[:2])[1]
    xlapy.compile(decoder(), "cpu", precision="bf16", **options)(past, new, ones)
    np.testing.assert_array_equal(past, [*new, *new])


def test_a_file_names_the_sizes_that_disagree(tmp_path):
    buckets = {"past": [8], "new": [2]}
    xlapy.compile(decoder(), "npu", buckets=buckets).save(path := tmp_path / "m.xlapy")
    with pytest.raises(xlapy.XlapyError, match=r"past of .* is 5, new of .* is 2, but total .* 6"):
        xlapy.load(path)(numbers(5, 8), numbers(2, 8), numbers(6))
    build = Builder()
    total = build.module(build.add(build.input(["n"], F32), build.input(["n"], F32)))
    xlapy.compile(total, "npu", buckets={"n": [8]}).save(path)
    with pytest.raises(xlapy.XlapyError, match="n of input 0 is 3, but n of input 1 is 4"):
        xlapy.load(path)(numbers(3), numbers(4))


def test_parts_of_open_sizes_that_fill_a_fixed_one_give_no_padding():
    run = xlapy.compile(decoder(), "reference")
    for past in (5, 4, 2):
        step(run, numbers(past, 8), numbers(6 - past, 8))
    assert run.compilations == 2
