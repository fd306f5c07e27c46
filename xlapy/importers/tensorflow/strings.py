"""Strings that a graph only picks and arranges, such as class labels, held as integer codes."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import tensorflow as tf
from attrs import frozen

from xlapy.ir import Array

#: The ops that move strings, or measure their tensor, and never look inside one.
MOVES = (
    *("BroadcastTo", "ConcatV2", "EnsureShape", "ExpandDims", "Fill", "Gather", "GatherNd"),
    *("GatherV2", "Pack", "Rank", "Reshape", "ReverseV2", "Select", "SelectV2", "Shape", "Size"),
    *("Slice", "Squeeze", "StridedSlice", "Tile", "Transpose", "Unpack"),
)
#: The code of the first label. Any code past the last label's stands for its own digits.
_FIRST_CODE = np.iinfo(np.int64).min


@frozen(eq=False)
class Strings:
    """A string tensor."""

    codes: Any
    #: Its value, if it is a constant.
    literal: Array | None = None


class Labels:
    """The strings of one graph, which all its translations share."""

    def __init__(self) -> None:
        self._codes: dict[bytes, int] = {}
        self._texts: dict[int, bytes] = {}
        self._lock = threading.Lock()

    def encode(self, texts: Array) -> Strings:
        with self._lock:
            for text in texts.flat:
                self._texts[self._codes.setdefault(text, _FIRST_CODE + len(self._codes))] = text
        codes = np.array([self._codes[text] for text in texts.flat], np.int64)
        return Strings(tf.constant(codes.reshape(texts.shape)), texts)

    def decode(self, codes: Array) -> Array:
        texts = [self._texts.get(code, b"%d" % code) for code in codes.ravel().tolist()]
        return np.array(texts, object).reshape(codes.shape)


@frozen(eq=False)
class Table:
    """A lookup table that has integer keys, at least one, and never changes."""

    keys: Array
    values: Array

    def find(self, labels: Labels, keys: Any, default: Any) -> Any:
        order, is_text = np.argsort(self.keys), isinstance(default, Strings)
        values = labels.encode(self.values[order]).codes if is_text else self.values[order]
        places = tf.searchsorted(self.keys[order], tf.reshape(keys, [-1]))
        places = tf.reshape(tf.minimum(places, len(order) - 1), tf.shape(keys))
        is_known = tf.equal(tf.gather(self.keys[order], places), keys)
        found = tf.where(is_known, tf.gather(values, places), default.codes if is_text else default)
        return Strings(found) if is_text else found
