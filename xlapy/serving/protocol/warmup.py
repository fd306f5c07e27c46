"""Replays the requests that a version brings with it, from a TFRecord file of PredictionLogs."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from xlapy.serving.calls import Call
from xlapy.serving.protocol import prediction
from xlapy.serving.protocol.messages import TYPES
from xlapy.serving.status import SEE_THE_LOG, ServingError, as_serving_error, invalid

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
MAX_RECORDS = 1000

#: A length and its checksum come before each record, and the data's checksum after it.
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4
_HANDLERS = {
    "predict_log": prediction.predict,
    "classify_log": prediction.classify,
    "regress_log": prediction.regress,
    "multi_inference_log": prediction.multi_inference,
}


async def replay(path: Path, call: Call) -> None:
    for index, record in enumerate(_records(path)):
        try:
            if index == MAX_RECORDS:
                raise invalid(f"there are more than {MAX_RECORDS} records")
            entry = TYPES["PredictionLog"].FromString(record)
            if (kind := entry.WhichOneof("log_type")) is None:
                raise invalid("it is no predict, classify, regress or multi-inference log")
            for _ in range(call.options.num_request_iterations_for_warmup or 1):
                await _HANDLERS[kind](call, getattr(entry, kind).request)
        except Exception as failure:
            error = invalid(str(failure)) if isinstance(failure, DecodeError) else failure
            cause = as_serving_error(error)
            # Warm-up requests are often real ones, and their errors quote values.
            hidden = ServingError(cause.code, cause.message, public=f"it failed; {SEE_THE_LOG}")
            raise hidden.within(f"{path}, record {index}") from None


def _records(path: Path) -> Iterator[bytes]:
    left = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_HEADER.size):
            size, _ = _HEADER.unpack(header.ljust(_HEADER.size))
            if (left := left - _HEADER.size - size - _FOOTER_BYTES) < 0:
                raise invalid(f"{path} is truncated, compressed or not a TFRecord file")
            yield file.read(size)
            file.read(_FOOTER_BYTES)
