"""A random ONNX node in the making, and the model that holds it."""

import random
import re
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

OLDEST_OPSET = 9
#: Repeats make a type more likely.
TYPES = "FLOAT FLOAT FLOAT FLOAT16 FLOAT16 BFLOAT16 DOUBLE INT8 UINT8 INT16 INT32 INT64 UINT64 BOOL"

_FLAGS = """align_corners antialias ceil_mode count_include_pad detect_negative detect_positive
    exclusive input_forget interleaved inverse is_causal keepdims largest linear_before_reset
    noop_with_empty_axes onesided periodic reverse saturate select_last_index storage_order upper"""
#: The attributes that depend on nothing else. A recipe may set any of them itself.
CHOICES = {
    **dict.fromkeys(_FLAGS.split(), (0, 1)),
    **dict.fromkeys(("alpha", "beta", "gamma", "bias", "lambd"), (0.1, 0.5, 0.75, 1.0, 2.0)),
    "approximate": ("none", "tanh"),
    "activation": ("none", "silu", "swish"),
    "chunk_size": (2, 64),
    "clip": (0.5, 3.0),
    "cubic_coeff_a": (-0.5, -0.75),
    "epsilon": (1e-5, 1e-3, 0.1),
    "extrapolation_value": (0.0, 10.0),
    "momentum": (0.5, 0.99),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "output_datatype": (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE),
    "p": (1, 2),
    "padding_mode": ("zeros", "border", "reflection"),
    "qk_matmul_output_mode": (0, 1, 2, 3),
    "round_mode": ("up", "down", "nearest"),
    "scale": (0.25, 1.0),
    "seed": (0, 7),
    "softcap": (0.0, 2.0),
    "sorted": (1,),
    "spatial_scale": (0.25, 0.5, 1.0),
    "stash_type": (1,),
}


@cache
def versions(name):
    """An operator's schemas, with the first opset of each that xlapy imports."""
    domain, _, kind = name.rpartition(".")
    if domain:
        return {21: None}
    found = [
        x for x in onnx.defs.get_all_schemas_with_history() if (x.domain, x.name) == ("", kind)
    ]
    found.sort(key=lambda schema: schema.since_version)
    by_opset = {max(schema.since_version, OLDEST_OPSET): schema for schema in found}
    return {opset: schema for opset, schema in by_opset.items() if not schema.deprecated}


def dtype_of(name):
    return helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name))


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def i64(values):
    return np.array(values, np.int64)


class Draft(random.Random):
    """A recipe draws from it, and calls `set` with the node's inputs and attributes."""

    def __init__(self, name, seed):
        super().__init__(f"{name} {seed}")
        self.name, self.numbers = name, np.random.default_rng(self.getrandbits(64))
        self.opset, self.schema = self.choice(list(versions(name).items()))
        self.inputs, self.attributes, self.outputs = [], {}, 1
        #: For an operator of sequences, the nodes that make and read them.
        self.before, self.after = [], []
        self.dtype = self.type_for(self.schema.inputs[0].type_str if self.has_inputs else "")
        for attribute in sorted(CHOICES):
            if self.has(attribute) and self.random() < 0.7:
                self.attributes[attribute] = self.choice(CHOICES[attribute])

    def __copy__(self):
        other = Draft(self.name, 0)
        vars(other).update(vars(self))
        return other

    @property
    def has_inputs(self):
        return bool(self.schema and self.schema.inputs)

    def has(self, attribute):
        return bool(self.schema) and attribute in self.schema.attributes

    def type_for(self, parameter):
        """One of the element types that the schema allows for a type parameter."""
        constraints = self.schema.type_constraints if self.schema else ()
        allowed = [x.allowed_type_strs for x in constraints if x.type_param_str == parameter]
        names = re.findall(r"tensor\((\w+)", str(allowed))
        return dtype_of(self.choice([x for x in TYPES.split() if x.lower() in names] or ["FLOAT"]))

    def set(self, *inputs, outputs=1, **named):
        """A named value is an attribute or an input, as the opset has it, or else is dropped."""
        self.inputs, self.outputs = list(inputs), outputs
        formal = [each.name for each in self.schema.inputs] if self.schema else []
        for name, value in named.items():
            if value is None:
                self.attributes.pop(name, None)
            elif self.has(name) or not self.schema:
                self.attributes[name] = value
            elif name in formal:
                self.inputs += [None] * (formal.index(name) + 1 - len(self.inputs))
                array = value if isinstance(value, np.ndarray) else i64(value)
                self.inputs[formal.index(name)] = array
        while self.inputs and self.inputs[-1] is None:
            self.inputs.pop()

    def pick(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.randrange(2)

    def maybe(self, value):
        return value if self.flag() else None

    def sizes(self, count, low=1, high=5):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, least_rank=1, most_rank=4):
        return self.sizes(self.randint(least_rank, most_rank))

    def signed(self, axis, rank):
        """Either spelling of an axis. Most operators took no negative one before opset 11."""
        return axis - rank * self.flag() * (self.opset >= 11)

    def axis(self, rank):
        return self.signed(self.randrange(rank), rank)

    def axes(self, rank):
        return [self.signed(x, rank) for x in self.sample(range(rank), self.randint(1, rank))]

    def integers(self, shape, low, high, dtype=np.int64):
        """From `low` up to `high`, which is left out."""
        return np.asarray(self.numbers.integers(low, high, shape)).astype(dtype)

    def uniform(self, shape, low, high, dtype=None):
        return np.asarray(self.numbers.uniform(low, high, shape)).astype(dtype or self.dtype)

    def data(self, shape, dtype=None, spread=1.0):
        dtype = np.dtype(dtype or self.dtype)
        if is_float(dtype):
            return np.asarray(self.numbers.normal(0, spread, shape)).astype(dtype)
        low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[dtype.kind]
        return self.integers(shape, low, high, dtype)

    def large(self, shape):
        """Now and then, f16 values whose sums and squares overflow."""
        is_large = self.dtype == np.float16 and self.flag()
        return self.uniform(shape, -6e4, 6e4) if is_large else self.data(shape)

    def tied(self, shape, *specials):
        """Values that repeat, with both zeros and `specials` among them if they are floats."""
        if not is_float(self.dtype) or self.flag():
            return self.data(shape)
        return self.numbers.choice([-1.0, -0.0, 0.0, 2.0, *specials], shape).astype(self.dtype)

    def stored(self, shape, dtype):
        """Any values of an integer type."""
        return self.integers(shape, np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype)

    def model(self, constants=(), convert=lambda array: array):
        """The model and its arguments. The inputs at the positions `constants` are weights."""
        arrays = {f"x{at}": convert(x) for at, x in enumerate(self.inputs) if x is not None}
        names = [f"x{at}" if x is not None else "" for at, x in enumerate(self.inputs)]
        weights = {x: arrays.pop(x) for x in (f"x{at}" for at in constants) if x in arrays}
        results = [f"y{at}" for at in range(self.outputs)]
        domain, _, kind = self.name.rpartition(".")
        names = self.before[-1].output if self.before else names
        node = helper.make_node(kind, names, results, domain=domain, **self.attributes)
        results = self.after[-1].output if self.after else results
        graph = helper.make_graph(
            [*self.before, node, *self.after],
            "test",
            [
                helper.make_tensor_value_info(n, code_of(x.dtype), x.shape)
                for n, x in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in weights.items()],
        )
        opsets = [helper.make_opsetid(*x) for x in {domain: 1, "": self.opset}.items()]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets), list(arrays.values())

    def __str__(self):
        def brief(x):
            return x if x is None else f"{x.dtype}{x.tolist() if x.size < 9 else x.shape}"

        attributes = {name: " ".join(str(x).split())[:60] for name, x in self.attributes.items()}
        return f"{self.name}-{self.opset} {attributes} of {[brief(x) for x in self.inputs]}"
