from importlib import resources

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

from xlapy.serving.protocol.messages import SCHEMA, read_text
from xlapy.serving.status import ServingError

pytestmark = pytest.mark.integration


def test_the_descriptors_are_those_of_the_proto_file(tmp_path):
    folder, made = resources.files("xlapy.serving.protocol"), tmp_path / "made.binpb"
    assert not protoc.main(["", f"-I{folder}", f"--descriptor_set_out={made}", "serving.proto"])
    committed = FileDescriptorSet.FromString((folder / "serving.binpb").read_bytes())
    assert FileDescriptorSet.FromString(made.read_bytes()) == committed


def test_the_schema_stays_out_of_the_pool_that_tensorflow_uses():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindFileByName(SCHEMA.name)


def test_a_config_file_is_utf_8(tmp_path):
    path, text = tmp_path / "m.config", 'prometheus_config {\n path: "/é" }'
    path.write_text(text, "utf-8-sig")
    assert read_text("MonitoringConfig", path).prometheus_config.path == "/é"
    path.write_text(text, "cp1252")
    with pytest.raises(ServingError, match=r"m\.config:2: this is not UTF-8"):
        read_text("MonitoringConfig", path)
