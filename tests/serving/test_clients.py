"""TensorFlow Serving's own stubs, and curl, against real models."""

import base64
import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

from tests.support.cli import DEMO_MODEL
from tests.support.serving import identity, publish, serve
from xlapy.cli.demo import load_task
from xlapy.serving.protocol.messages import TYPES

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def api():
    """Imported late, since TensorFlow takes seconds."""
    import tensorflow as tf
    from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

    class Api:
        def __init__(self, client):
            self.prediction = prediction_service_pb2_grpc.PredictionServiceStub(client.channel)
            self.models = model_service_pb2_grpc.ModelServiceStub(client.channel)

        def predict(self, signature="", **inputs):
            spec = {"name": "default", "signature_name": signature}
            tensors = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
            reply = self.prediction.Predict(
                official("PredictRequest")(model_spec=spec, inputs=tensors)
            )
            return {name: tf.make_ndarray(each) for name, each in reply.outputs.items()}

    return Api


def official(name):
    from google.protobuf import symbol_database

    return symbol_database.Default().GetSymbol(f"tensorflow.serving.{name}")


def curl(client, body):
    url = f"http://127.0.0.1:{client.rest_port}/v1/models/default:predict"
    text = json.dumps(body, default=np.ndarray.tolist)
    command = ["curl", "--silent", "--fail", "--noproxy", "*", "--data", "@-", url]
    return json.loads(subprocess.check_output(command, input=text, text=True))


def test_our_fields_are_numbered_and_typed_as_the_official_ones(api):
    from tensorflow_serving.apis import prediction_log_pb2  # noqa: F401

    roots = [name for name in TYPES if name.endswith(("Request", "Response", "Map", "nLog"))]
    pending = [(TYPES[x].DESCRIPTOR, official(x).DESCRIPTOR) for x in roots if "Health" not in x]
    while pending:
        ours, theirs = pending.pop()
        if ours.name.endswith("Config"):  # In a text file, an unknown field is an error.
            assert set(theirs.fields_by_name) <= set(ours.fields_by_name)
        for field in (each for each in ours.fields if each.name != "backend"):
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (other.number, other.is_repeated)
            assert field.type == other.type or (field.type, other.type) == (5, 14)  # int32, enum
            assert bool(field.containing_oneof) <= bool(other.containing_oneof)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number
            if field.message_type:
                pending.append((field.message_type, other.message_type))


def test_a_keras_saved_model(api, tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,), name="features"), *layers])
    model.export(tmp_path / "1", verbose=False)
    rows = np.random.default_rng(0).standard_normal((2, 4), np.float32)
    expected = pytest.approx(np.asarray(model(rows)), abs=1e-6)
    spec = {"name": "default"}
    with serve(model_base_path=tmp_path, enable_batching=True) as client:
        stubs = api(client)
        assert stubs.predict(features=rows)["output_0"] == expected
        assert stubs.predict("serve", features=rows)["output_0"] == expected
        assert np.array(curl(client, {"instances": rows})["predictions"]) == expected

        request = official("GetModelMetadataRequest")(
            model_spec=spec, metadata_field=["signature_def"]
        )
        signatures = official("SignatureDefMap")()
        assert (
            stubs.prediction.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
        )
        shape = signatures.signature_def["serving_default"].inputs["features"].tensor_shape
        assert [each.size for each in shape.dim] == [-1, 4]

        request = official("ClassificationRequest")(model_spec=spec)
        for row in rows:
            features = request.input.example_list.examples.add().features
            features.feature["features"].float_list.value.extend(row)
        found = stubs.prediction.Classify(request).result.classifications
        assert np.array([[x.score for x in each.classes] for each in found]) == expected


def example(**features):
    import tensorflow as tf

    listed = {
        name: {"float_list" if isinstance(x[0], float) else "int64_list": {"value": x}}
        for name, x in features.items()
    }
    return tf.train.Example(features={"feature": listed})


@pytest.mark.parametrize("batched", [False, True])
def test_a_saved_model_that_parses_examples(api, tmp_path, batched, caplog):
    import tensorflow as tf

    module, strings = tf.Module(), [tf.TensorSpec([None], tf.string, "examples")]
    module.table = tf.Variable(np.random.default_rng(0).standard_normal((600, 2), np.float32))
    features = {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "x": tf.io.FixedLenFeature([2], tf.float32, [0.5, -1]),
        "name": tf.io.FixedLenFeature([], tf.string, ""),
        "tags": tf.io.VarLenFeature(tf.int64),
    }

    @tf.function(input_signature=strings)
    def scores(examples):
        parsed = tf.io.parse_example(examples, features)
        return {"scores": tf.gather(module.table, parsed["id"]) * parsed["x"]}

    @tf.function(input_signature=strings)
    def tags(examples):
        return tf.reduce_sum(tf.io.parse_example(examples, features)["tags"].values)

    tf.saved_model.save(module, str(tmp_path / "1"), {"serving_default": scores, "tags": tags})
    given = [example(id=[7], x=[2.0, 3.0]), example(id=[599], tags=[1, 2])]
    serialized = np.array([each.SerializeToString() for each in given], object)
    expected = pytest.approx(scores(serialized)["scores"].numpy())
    with serve(model_base_path=tmp_path, enable_batching=batched) as client:
        assert "tags is left out" in caplog.text and "variable length" in caplog.text
        stubs = api(client)
        assert stubs.predict(examples=serialized)["scores"] == expected
        rows = [{"b64": base64.b64encode(each).decode()} for each in serialized]
        assert np.array(curl(client, {"instances": rows})["predictions"]) == expected

        request = official("ClassificationRequest")(model_spec={"name": "default"})
        request.input.example_list.examples.extend(given)
        found = stubs.prediction.Classify(request).result.classifications
        assert np.array([[x.score for x in each.classes] for each in found]) == expected
        body = {"context": {"id": 599, "name": "n"}, "examples": [{"id": 7, "x": [2, 3.0]}, {}]}
        found = client.rest("default:classify", body)[1]["results"]
        assert np.array([[score for _, score in each] for each in found]) == expected

        for method, body, cause in [
            ("predict", {"instances": ["junk"]}, "Could not parse example input 0"),
            ("classify", {"examples": [{"x": [1, 2]}]}, "lacks the feature 'id'"),
            ("classify", {"examples": [{"id": 0.5}]}, "is not of expected type: int64"),
            ("classify", {"examples": [{"id": 1, "x": 1}]}, "do not make a row"),
            ("classify", {"examples": [{"id": [["a"]]}]}, "flat list"),
            ("classify", {"examples": [{"id": None}]}, "Type: Null"),
            ("classify", {"examples": [{"\ud800": 1}]}, "not valid Unicode"),
        ]:
            status, reply = client.rest(f"default:{method}", body)
            assert status == 400 and cause in reply["error"]


def test_a_regression_signature_from_tensorflow_1(tmp_path):
    from tensorflow.compat import v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        examples, half = tf.placeholder(tf.string), tf.Variable(0.5, use_resource=False)
        keys = {"dense_keys": ["x"], "dense_defaults": [tf.constant([], tf.float32)]}
        none = {"names": [], "sparse_keys": [], "sparse_types": []}
        parsed = tf.raw_ops.ParseExample(serialized=examples, dense_shapes=[[1]], **keys, **none)
        y = half * parsed.dense_values[0] + 2
        session.run(tf.global_variables_initializer())
        signatures = {"x_to_y": tf.saved_model.regression_signature_def(examples, y)}
        builder = tf.saved_model.Builder(str(tmp_path / "1"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    body = {"signature_name": "x_to_y", "examples": [{"x": 1.0}, {"x": 2}]}
    with serve(model_base_path=tmp_path) as client:
        assert client.rest("default:regress", body) == (200, {"results": [2.5, 3]})


def test_regression_status_and_reload(api, tmp_path):
    publish(tmp_path, 4, identity(x="?xf32"))
    spec = {"name": "default"}
    context = {"features": {"feature": {"x": {"float_list": {"value": [2.5]}}}}}
    given = {"example_list_with_context": {"examples": [{}], "context": context}}
    with serve(model_base_path=tmp_path) as client:
        stubs = api(client)
        reply = stubs.prediction.Regress(
            official("RegressionRequest")(model_spec=spec, input=given)
        )
        assert [each.value for each in reply.result.regressions] == [2.5]
        tasks = [{"model_spec": spec, "method_name": "tensorflow/serving/regress"}]
        request = official("MultiInferenceRequest")(tasks=tasks, input=given)
        assert stubs.prediction.MultiInference(request).results[0].regression_result == reply.result

        config = {"model_config_list": {"config": [{"name": "new", "base_path": str(tmp_path)}]}}
        stubs.models.HandleReloadConfigRequest(official("ReloadConfigRequest")(config=config))
        reply = stubs.models.GetModelStatus(
            official("GetModelStatusRequest")(model_spec={"name": "new"})
        )
        (status,) = reply.model_version_status
        assert (status.version, status.state, status.status.error_code) == (4, status.AVAILABLE, 0)


def test_minilm(api):
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids = np.array([[101, 7592, 2088, 102], [101, 4937, 102, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    expected = pytest.approx(onnxruntime.InferenceSession(path).run(None, inputs)[0], abs=1e-4)
    with serve(path, fallback=False, enable_batching=True) as client:
        assert api(client).predict(**inputs)["last_hidden_state"] == expected
        rows = [{name: array[row] for name, array in inputs.items()} for row in range(2)]
        assert np.array(curl(client, {"instances": rows})["predictions"]) == expected
        assert client.server.core.metrics.page().count(b'batch_size_count{model="default"} 2.0')


def test_the_demo_model_on_the_npu(api):
    task = load_task()
    expected = pytest.approx(task.expected, abs=1e-4)
    with serve(DEMO_MODEL, backend="npu", fallback=False, rest_api_timeout_in_ms=0) as client:
        (scores,) = api(client).predict(input0=task.images).values()
        assert scores == expected
        assert np.array(curl(client, {"instances": task.images})["predictions"]) == expected
