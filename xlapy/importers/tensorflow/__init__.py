"""The TensorFlow importer. It needs the `tensorflow` extra."""

from xlapy.errors import XlapyError
from xlapy.importers.tensorflow.notices import quiet_start

try:
    with quiet_start():
        import tensorflow  # noqa: F401
except ImportError as error:
    advice = "needs the tensorflow extra: pip install 'xlapy[tensorflow]'"
    raise XlapyError(f"reading a TensorFlow model {advice}") from error

from xlapy.importers.tensorflow.objects import from_tensorflow
from xlapy.importers.tensorflow.saved_model import SavedSignature, load_saved_model, load_signatures

__all__ = ["SavedSignature", "from_tensorflow", "load_saved_model", "load_signatures"]
