"""SavedModels, TensorFlow Serving's own among them, answer as they do there."""

import json
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from tests.support.serving import serve, serve_command
from tests.support.texts import corpus_root
from xlapy.serving.protocol.messages import TYPES

pytestmark = pytest.mark.integration

v1 = tf.compat.v1
EXAMPLES = [{"x": 1.0}, {"x": 2.0}]


def upstream(name):
    if not (path := corpus_root().parent / "tf-serving" / name).exists():
        pytest.skip(f"it needs TensorFlow Serving's {name} in tf-serving, beside XLAPY_CORPUS")
    return path


def curl(client, path, body=None):
    posted = ["-d", body, "-X", "POST"] if body else []
    url = f"http://localhost:{client.rest_port}/v1/models/{path}"
    command = ["curl", "--silent", "--noproxy", "*", "--write-out", "\n%{http_code}", *posted, url]
    text, _, status = subprocess.check_output(command, text=True).rpartition("\n")
    return int(status), json.loads(text)


@pytest.mark.integration("curl")
def test_the_examples_of_the_rest_guide():
    base = f"{upstream('saved_model_half_plus_three')}/"
    with serve_command(model_name="half_plus_three", model_base_path=base) as client:
        status = {"error_code": "OK", "error_message": ""}
        version = {"version": "123", "state": "AVAILABLE", "status": status}
        assert curl(client, "half_plus_three") == (200, {"model_version_status": [version]})
        reply = curl(client, "half_plus_three:predict", '{"instances": [1.0,2.0,5.0]}')
        assert reply == (200, {"predictions": [3.5, 4.0, 5.5]})
        body = json.dumps({"signature_name": "tensorflow/serving/regress", "examples": EXAMPLES})
        assert curl(client, "half_plus_three:regress", body) == (200, {"results": [3.5, 4.0]})
        reply = curl(client, "half:predict", '{"instances": [1.0,5.0]}')
        assert reply == (404, {"error": "Servable not found for request: Latest(half)"})
        assert "WARNING" not in client.log()


@pytest.mark.parametrize(("kind", "batched"), [("cpu", False), ("cpu", True), ("tf2_cpu", False)])
def test_the_quick_start(kind, batched, caplog):
    base = upstream(f"saved_model_half_plus_two_{kind}")
    with serve(model_base_path=base, enable_batching=batched) as client:
        assert client.predict("default", [1.0, 2.0, 5.0]) == [2.5, 3.0, 4.5]
        assert client.predict("default/versions/123", [[1.0], [2.0]]) == [[2.5], [3.0]]
        assert client.rest("default:predict", {"inputs": {"x": 2}}) == (200, {"outputs": 3.0})
        for method, signature, results in [
            ("regress", "regress_x_to_y", [2.5, 3.0]),
            ("regress", "regress_x_to_y2", [3.5, 4.0]),
            ("classify", "classify_x_to_y", [[["", 2.5]], [["", 3.0]]]),
        ]:
            body = {"signature_name": signature, "examples": EXAMPLES}
            assert client.rest(f"default:{method}", body) == (200, {"results": results})
        assert "is not batched" not in caplog.text
        if kind == "cpu":
            expected = json.loads(upstream("half_plus_two_model_metadata.json").read_text())
            assert client.rest("default/metadata") == (200, expected)


def test_defaults_checks_and_shapes_that_the_graph_refuses(tmp_path):
    module = tf.Module()
    module.table = tf.Variable([[10.0, 1], [20, 2], [30, 3]])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32), tf.TensorSpec([2])])
    def scale(ids, gain=tf.constant([2.0, 3.0])):  # noqa: B008
        return {"y": tf.gather(module.table, ids) * gain}

    tf.saved_model.save(module, str(tmp_path / "1"), scale)
    with serve(model_base_path=tmp_path) as client:
        spec, ids = {"name": "default"}, np.array([2], np.int32)
        assert client.predict_rpc(spec, ids=ids)[1]["y"].tolist() == [[60, 9]]
        assert client.predict_rpc(spec, ids=ids, gain=np.ones(2, "f4"))[1]["y"].tolist() == [
            [30, 3]
        ]
        for inputs, cause in [
            ({"ids": [7], "gain": [1, 1]}, "(Gather): an index must be in [0, 3), but got 7"),
            ({"ids": [0], "gain": [1, 1, 1]}, "Dimensions must be equal"),
        ]:
            status, reply = client.rest("default:predict", {"inputs": inputs})
            assert status == 400 and cause in reply["error"]


def save_classifier(session, folder):
    serialized = v1.placeholder(tf.string)
    scores = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([3], tf.float32)})["x"]
    names, (best, places) = tf.constant(["ant", "bee", "käfer"]), tf.math.top_k(scores, 2)
    entries = tf.lookup.KeyValueTensorInitializer(tf.constant([2, 0], tf.int64), names[::-2])
    table, repeats = tf.lookup.StaticHashTable(entries, "?"), [tf.shape(scores)[0], 1]
    outputs = {
        "tiled": (tf.tile(names[None], repeats), scores),
        "gathered": (tf.gather(names, places), best),
        "looked up": (table.lookup(tf.cast(places, tf.int64)), best),
        "numbered": (tf.tile(tf.as_string(tf.range(3))[None], repeats), scores),
        "alone": (tf.gather(names, places), None),
    }
    signatures = {
        name: v1.saved_model.classification_signature_def(serialized, *pair)
        for name, pair in outputs.items()
    }
    builder = v1.saved_model.Builder(str(folder))
    builder.add_meta_graph_and_variables(
        session, ["serve"], signatures, main_op=v1.tables_initializer()
    )
    builder.save()


@pytest.mark.parametrize("batched", [False, True])
def test_classify_gives_string_labels(tmp_path, batched):
    with tf.Graph().as_default(), v1.Session() as session:
        save_classifier(session, tmp_path / "1")
    examples = [{"x": [1.0, 2.0, 3.0]}, {"x": [6.0, 4.0, 5.0]}]
    with serve(model_base_path=tmp_path, enable_batching=batched) as client:
        for name, first in {
            "tiled": [["ant", 1], ["bee", 2], ["käfer", 3]],
            "gathered": [["käfer", 3], ["bee", 2]],
            "looked up": [["käfer", 3], ["?", 2]],
            "numbered": [["0", 1], ["1", 2], ["2", 3]],
            "alone": [["käfer", 0], ["bee", 0]],
        }.items():
            _, reply = client.rest(
                "default:classify", {"signature_name": name, "examples": examples}
            )
            assert len(reply["results"]) == 2 and reply["results"][0] == first
        request = TYPES["ClassificationRequest"](
            model_spec={"name": "default", "signature_name": "gathered"}
        )
        example = request.input.example_list.examples.add()
        example.features.feature["x"].float_list.value.extend([6, 4, 5])
        (found,) = client.rpc("Classify", request, "ClassificationResponse").result.classifications
        assert [(each.label, each.score) for each in found.classes] == [("ant", 6), ("käfer", 5)]
