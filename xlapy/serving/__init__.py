"""A model server with TensorFlow Serving's life cycle and protocol.

These names need no extra. `xlapy.serving.server.ModelServer` needs the `serving` extra.
"""

from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.batching import BatchQueue, BatchRunner, Scheduler
from xlapy.serving.lifecycle.loader import Loader
from xlapy.serving.lifecycle.manager import Handle, Manager
from xlapy.serving.lifecycle.policy import State, availability_preserving, resource_preserving
from xlapy.serving.lifecycle.records import VersionStatus
from xlapy.serving.lifecycle.sources import (
    FileSystemSource,
    Source,
    Stillness,
    VersionChoice,
    announce,
)
from xlapy.serving.options import ServerOptions
from xlapy.serving.plugins import hookimpl
from xlapy.serving.servables.interface import (
    DEFAULT_SIGNATURE,
    STRING,
    Kind,
    LoadContext,
    Servable,
    SignatureDef,
    TensorSpec,
)
from xlapy.serving.servables.model import ModelLoader
from xlapy.serving.servables.table import LookupTable, TableLoader
from xlapy.serving.status import Code, ServingError

__all__ = [
    "DEFAULT_SIGNATURE",
    "STRING",
    "BatchQueue",
    "BatchRunner",
    "BatchingParameters",
    "Code",
    "FileSystemSource",
    "Handle",
    "Kind",
    "LoadContext",
    "Loader",
    "LookupTable",
    "Manager",
    "ModelLoader",
    "Scheduler",
    "Servable",
    "ServerOptions",
    "ServingError",
    "SignatureDef",
    "Source",
    "State",
    "Stillness",
    "TableLoader",
    "TensorSpec",
    "VersionChoice",
    "VersionStatus",
    "announce",
    "availability_preserving",
    "hookimpl",
    "resource_preserving",
]
