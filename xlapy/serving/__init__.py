"""A model server with TensorFlow Serving's life cycle and protocol.

These names need no extra. `xlapy.serving.server.ModelServer` needs the `serving` extra.
"""

from xlapy.serving.batching import BatchQueue, Scheduler
from xlapy.serving.lifecycle.loader import Loader
from xlapy.serving.lifecycle.manager import Manager
from xlapy.serving.lifecycle.policy import availability_preserving, resource_preserving
from xlapy.serving.lifecycle.sources import FileSystemSource, Source, announce
from xlapy.serving.options import ServerOptions
from xlapy.serving.plugins import hookimpl
from xlapy.serving.servables.interface import Kind, Servable, SignatureDef, TensorSpec

__all__ = [
    "BatchQueue",
    "FileSystemSource",
    "Kind",
    "Loader",
    "Manager",
    "Scheduler",
    "Servable",
    "ServerOptions",
    "SignatureDef",
    "Source",
    "TensorSpec",
    "announce",
    "availability_preserving",
    "hookimpl",
    "resource_preserving",
]
