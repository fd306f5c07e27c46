"""A request that fails a check, or loops for ever, harms no other."""

from concurrent.futures import Future, ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import xlapy
from tests.support.onnx_models import parse_model
from tests.support.serving import TYPES, batching, fill_proto, publish, serve
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.batching import BatchQueue, Scheduler
from xlapy.serving.status import Code

# Zeros, on which a model is warmed up, fail the division.
LOOKUP = """g (int64[N] i) => (float[N] y, int64[N] q)
    <float[3] table = {10, 20, 30}, int64 two = {2}> {
      [lookup] y = Gather(table, i)
      q = Div(two, i)
    }"""
COUNTING = """
func.func @main(%step: tensor<i32> {xlapy.name = "step"}) -> tensor<i32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %six = stablehlo.constant dense<6> : tensor<i32>
  %r = stablehlo.while(%i = %zero) : tensor<i32> cond {
    %more = stablehlo.compare NE, %i, %six : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %step : tensor<i32>
    stablehlo.return %next : tensor<i32>
  }
  return %r : tensor<i32>
}"""


def test_a_failed_check_is_a_400_for_that_request_alone(tmp_path):
    publish(tmp_path / "m", 1, parse_model(LOOKUP).SerializeToString(), "model.onnx")
    parameters = "max_batch_size { value: 3 } batch_timeout_micros { value: 200000 }"
    with serve(model_base_path=tmp_path / "m", **batching(tmp_path, parameters)) as client:

        def ask(index):
            with client.another() as own:
                return own.rest("default:predict", {"instances": [index]})

        with ThreadPoolExecutor(3) as threads:
            first, (status, reply), last = threads.map(ask, [1, 7, 2])
        assert first == (200, {"predictions": [{"y": 20, "q": 2}]})
        assert last == (200, {"predictions": [{"y": 30, "q": 1}]})
        assert status == 400 and "(lookup)" in reply["error"] and "got 7" in reply["error"]
        with pytest.raises(grpc.RpcError) as caught:
            client.predict_rpc({"name": "default"}, i=np.int64([1, 2, 7]))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_deadline_frees_the_only_worker(tmp_path):
    publish(tmp_path, 1, COUNTING)
    flags = {"rest_api_num_threads": 1, "grpc_max_threads": 1, "rest_api_timeout_in_ms": 200}
    with serve(model_base_path=tmp_path, **flags) as client:
        assert client.rest("default:predict", {"inputs": 0})[0] == 504
        request = TYPES["PredictRequest"](model_spec={"name": "default"})
        fill_proto(request.inputs["step"], "step", np.array(0, np.int32), as_content=True)
        predict = client.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            predict(request.SerializeToString(), timeout=0.3)
        outputs = client.predict_rpc({"name": "default"}, step=np.array(2, np.int32))[1]
        assert list(outputs.values()) == [6]


def test_the_rest_of_a_stopped_batch_runs_again():
    count, started = xlapy.compile(xlapy.parse(COUNTING)), Future()

    class Runner:
        def sizes(self, waiting_rows):
            return [1, 2]

        def run(self, arrays):
            if not started.done():
                started.set_result(len(arrays[0]))
            return [np.array([int(count(step)[0]) for step in arrays[0]])]

    scheduler, runner = Scheduler(1), Runner()
    queue = BatchQueue(scheduler, BatchingParameters(max_batch_size=2, batch_timeout_micros=10**9))
    flag = xlapy.StopFlag()
    endless = flag.call(queue.submit, runner, [np.int32([0])], list)
    other = queue.submit(runner, [np.int32([2])], list)
    rows = started.result()
    flag.set()
    assert (rows, other.result(), endless.exception().code) == (2, [[6]], Code.DEADLINE_EXCEEDED)
    scheduler.close()
