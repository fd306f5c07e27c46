"""Every pass, and the order in which they run."""

from __future__ import annotations

_SWEEP = ("cse", "dce")
_TIDY = ("fold_constants", "simplify", "simplify_control_flow", "hoist", *_SWEEP)

#: The whole pipeline. A stage runs those of its passes that suit the graph and the backend.
PIPELINE = {
    "optimize": (
        "collectives",  # Become copies between devices, unless the backend takes them whole.
        "inline",
        "flatten_tuples",
        *_TIDY,
        "prove_checks",
        "recognize",
        "recognize_layers",
        "fold_transposes",
        *_SWEEP,
        "fold_scales",
        *_SWEEP,
        "tensors_only",  # No tuple is left, and no token at a custom call.
    ),
    "narrow": ("group_quantized", "precision", "recognize_layers"),
    # Checks and random state become ordinary ops, with inputs and results that no caller sees.
    "expose": ("hidden",),
    # The backend's declared layout, its own patterns, and lowerings of whatever it declines.
    "lower": ("declared_layout", "patterns", "lower", "sum_in_pieces", *_TIDY),
    # The graph is partitioned here. For each partition: `Compiler.run_passes`, `build_program`.
    "backend": ("layout", "split", "recast_maxima", "pack", "fuse"),
    "instructions": ("schedule", "share_buffers"),
}

#: Every pass that can be switched off, with what it does.
PASS_NAMES = {
    "inline": "replace calls by their callees",
    "flatten_tuples": "replace tuples by their members",
    "fold_constants": "compute small results whose operands are known",
    "simplify": "apply local rewrites that keep every value",
    "simplify_control_flow": "pick known branches, and move known scalars into regions",
    "hoist": "move work that never changes out of loops",
    "prove_checks": "drop the run-time checks that cannot fail",
    "recognize": "find softmax, layer norm and gelu",
    "recognize_layers": "find attention, RMS norm and rotary embedding, for a backend that gains",
    "fold_transposes": "fold transposes into dots and convolutions",
    "fold_scales": "fold batch norm and constant scales into the weights before them",
    "cse": "compute repeated expressions once",
    "dce": "remove unused nodes, loop state and branch results",
    "group_quantized": "make dequantize, compute and quantize one op, on backends that take it",
    "sum_in_pieces": "add up long f32 sums and dots piece by piece, so that they do not drift",
    "layout": "run convolutions channels-last, on backends that do so",
    "pack": "store weights as panels and pad images, on backends that do so",
    "split": "cut long sums with few results in two, on backends that do so",
    "recast_maxima": "fold float maxima and argmax as suits vectors, on backends that do so",
    "fuse": "group ops into kernels, on backends that do so",
    "schedule": "order instructions for low memory",
    "share_buffers": "let a result overwrite an operand that is no longer needed",
}
