"""The classes of serving.proto, in a pool of their own so that they never meet TensorFlow's."""

from __future__ import annotations

from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from xlapy.errors import XlapyError
from xlapy.files import decode_text
from xlapy.serving.status import SEE_THE_LOG, Code, ServingError, invalid

PACKAGE = "tensorflow.serving"
_LARGEST_TEXT = 16 << 20

#: An instance of one of the classes in `TYPES`.
Message: TypeAlias = Any


def _load_schema() -> Any:
    descriptors = resources.files(__package__).joinpath("serving.binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(descriptors).file
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


SCHEMA = _load_schema()
TYPES = {
    name: message_factory.GetMessageClass(descriptor)
    for name, descriptor in SCHEMA.message_types_by_name.items()
}


def read_text(type_name: str, path: str | Path) -> Message:
    """A message from a file in protobuf's text format."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_TEXT + 1)
        if len(data) > _LARGEST_TEXT:
            raise XlapyError(f"{path} is over {_LARGEST_TEXT >> 20} MiB, so it is no {type_name}")
        return text_format.Parse(decode_text(data, path), TYPES[type_name]())
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from None
    except XlapyError as error:
        raise invalid(str(error)) from None
    except (text_format.ParseError, ValueError) as error:
        # The parser quotes the line, which in an SSLConfig could be a private key.
        place, _, rest = str(error).partition(" : ")
        problem = rest.rpartition("': ")[2] if type_name == "SSLConfig" else rest
        verdict, line = f"{path} is not a valid {type_name}", place if rest else SEE_THE_LOG
        message = f"{verdict}: {place} {problem}".strip()
        raise ServingError(Code.INVALID_ARGUMENT, message, public=f"{verdict}: {line}") from None
