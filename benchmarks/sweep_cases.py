"""The rows of the sweep: single heavy ops, with shapes and attributes from real architectures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from attrs import field, frozen
from jax import lax

from benchmarks.workloads import aligned
from xlapy.ir import Array

Shape = tuple[int, ...]


@frozen
class Operand:
    """Normally distributed f32 values, or i64 indices under `below`."""

    shape: Shape
    below: int = 0
    #: A weight is compiled into the program.
    is_weight: bool = False

    def draw(self, random: np.random.Generator) -> Array:
        if self.below:
            return aligned(random.integers(self.below, size=self.shape))
        return aligned(random.standard_normal(self.shape, np.float32))


@frozen
class Case:
    """One op as a JAX function and, if ONNX has it, as a node that gives the same results."""

    name: str
    operands: tuple[Operand, ...]
    function: Callable[..., Any]
    op_type: str = ""
    attributes: Mapping[str, Any] = field(factory=dict)
    #: The node's further inputs, which are constants. None leaves one out.
    settings: tuple[Any, ...] = ()
    #: Whether the function asks for other work than the node, so that only XLA is its peer.
    differs_in_jax: bool = False


def _products() -> Iterator[Case]:
    for name, lhs, rhs in (
        ("bert_qkv", (128, 768), (768, 2304)),
        ("bert_ffn", (128, 3072), (3072, 768)),
        ("vit_patches", (197, 384), (384, 1536)),
        ("swin_window", (3136, 96), (96, 288)),
        ("resnet_head", (1, 2048), (2048, 1000)),
        ("gpt2_beam", (4, 768), (768, 3072)),
        ("lstm_gates", (16, 256), (256, 1024)),
        ("lora_down", (512, 1024), (1024, 8)),
        ("lora_up", (512, 8), (8, 1024)),
        ("moe_router", (2048, 512), (512, 4)),
        ("squad_spans", (384, 768), (768, 2)),
        ("dlrm_logit", (4096, 256), (256, 1)),
        ("pointnet_input", (32768, 3), (3, 64)),
        ("nerf_colour", (16384, 128), (128, 3)),
        ("colour_matrix", (65536, 3), (3, 3)),
        ("mel_filters", (3000, 201), (201, 80)),
    ):
        yield Case(name, (Operand(lhs), Operand(rhs, is_weight=True)), jnp.matmul, "MatMul")
    for name, lhs, rhs in (
        ("bert_scores", (12, 128, 64), (12, 64, 128)),
        ("swin_scores", (192, 49, 32), (192, 32, 49)),
        ("decode_scores", (32, 1, 128), (32, 128, 1024)),
        ("decode_values", (32, 1, 1024), (32, 1024, 128)),
        ("dlrm_interaction", (512, 27, 16), (512, 16, 27)),
        ("skinning", (6890, 4, 4), (6890, 4, 1)),
        ("pose_chain", (8192, 3, 3), (8192, 3, 3)),
        ("retrieval", (20000, 128), (128,)),
        ("outer", (1024, 1), (1, 1024)),
        ("inner", (1 << 20,), (1 << 20,)),
    ):
        yield Case(name, (Operand(lhs), Operand(rhs)), jnp.matmul, "MatMul")
    for name, equation, lhs, rhs in (
        ("dense_weight_gradient", "bi,bo->io", (2048, 256), (2048, 256)),
        ("head_weight_gradient", "bi,bo->io", (8192, 128), (8192, 2)),
        ("style_gram", "cp,dp->cd", (64, 16384), (64, 16384)),
        ("heads_last_scores", "qhd,khd->hqk", (256, 8, 64), (256, 8, 64)),
        ("mask2former_masks", "qc,chw->qhw", (100, 256), (256, 64, 64)),
        ("row_dots", "bd,bd->b", (8192, 64), (8192, 64)),
    ):
        operands, function = (Operand(lhs), Operand(rhs)), partial(jnp.einsum, equation)
        yield Case(name, operands, function, "Einsum", {"equation": equation})


#: The image, the output features, the window, the stride, the padding, the dilation, the groups.
_CONVOLUTIONS = {
    "resnet_stem": ((1, 3, 224, 224), 64, (7, 7), 2, 3, 1, 1),
    "resnet_3x3": ((1, 64, 56, 56), 64, (3, 3), 1, 1, 1, 1),
    "resnet_last": ((1, 512, 7, 7), 512, (3, 3), 1, 1, 1, 1),
    "resnet_shortcut": ((1, 256, 56, 56), 512, (1, 1), 2, 0, 1, 1),
    "resnext_groups": ((1, 128, 56, 56), 128, (3, 3), 1, 1, 1, 32),
    "regnet_groups": ((1, 208, 14, 14), 208, (3, 3), 1, 1, 1, 26),
    "shufflenet_groups": ((1, 240, 28, 28), 60, (1, 1), 1, 0, 1, 3),
    "mobilenet_expand": ((1, 16, 112, 112), 96, (1, 1), 1, 0, 1, 1),
    "mobilenet_depthwise": ((1, 144, 56, 56), 144, (3, 3), 1, 1, 1, 144),
    "efficientnet_depthwise": ((1, 144, 56, 56), 144, (5, 5), 2, 2, 1, 144),
    "convnext_depthwise": ((1, 96, 56, 56), 96, (7, 7), 1, 3, 1, 96),
    "replknet_depthwise": ((1, 128, 14, 14), 128, (27, 27), 1, 13, 1, 128),
    "depth_multiplier": ((1, 32, 56, 56), 64, (3, 3), 1, 1, 1, 32),
    "ssim_blur": ((1, 3, 256, 256), 3, (11, 11), 1, 5, 1, 3),
    "sobel": ((1, 1, 512, 512), 2, (3, 3), 1, 1, 1, 1),
    "yolo_stem": ((1, 3, 320, 320), 16, (3, 3), 2, 1, 1, 1),
    "vgg_first": ((1, 3, 224, 224), 64, (3, 3), 1, 1, 1, 1),
    "lenet": ((64, 1, 28, 28), 6, (5, 5), 1, 2, 1, 1),
    "vit_patches": ((1, 3, 224, 224), 384, (16, 16), 16, 0, 1, 1),
    "inception_1x7": ((1, 128, 17, 17), 192, (1, 7), 1, 0, 1, 1),
    "deeplab_atrous": ((1, 256, 33, 33), 64, (3, 3), 1, 12, 12, 1),
    "srgan_output": ((1, 64, 96, 96), 3, (9, 9), 1, 4, 1, 1),
    "dncnn_output": ((1, 64, 128, 128), 1, (3, 3), 1, 1, 1, 1),
    "unet_logits": ((1, 64, 128, 128), 2, (1, 1), 1, 0, 1, 1),
    "cbam_attention": ((8, 2, 56, 56), 1, (7, 7), 1, 3, 1, 1),
    "whisper_stem": ((1, 80, 1500), 384, (3,), 1, 1, 1, 1),
    "wav2vec_stem": ((1, 1, 16000), 512, (10,), 5, 0, 1, 1),
    "wav2vec_positions": ((1, 768, 49), 768, (128,), 1, 64, 1, 16),
    "wavenet_dilated": ((1, 32, 8000), 64, (2,), 1, 0, 256, 1),
    "conformer_depthwise": ((1, 256, 500), 256, (31,), 1, 15, 1, 256),
    "mamba_depthwise": ((1, 1536, 256), 1536, (4,), 1, 3, 1, 1536),
    "stft": ((1, 1, 16000), 514, (512,), 128, 0, 1, 1),
    "fir_filter": ((1, 1, 48000), 1, (129,), 1, 64, 1, 1),
    "c3d": ((1, 32, 8, 28, 28), 32, (3, 3, 3), 1, 1, 1, 1),
    "x3d_depthwise": ((1, 54, 8, 28, 28), 54, (3, 3, 3), 1, 1, 1, 54),
}
_TRANSPOSED = {
    "istft": ((1, 514, 50), 1, (1024,), 256, 0, 1, 1),
    "fcn_8x": ((1, 21, 16, 16), 21, (16, 16), 8, 0, 1, 1),
    "fcn_bilinear": ((1, 21, 16, 16), 21, (16, 16), 8, 4, 1, 21),
    "unet_up": ((1, 256, 28, 28), 128, (2, 2), 2, 0, 1, 1),
    "dcgan_first": ((16, 100, 1, 1), 512, (4, 4), 1, 0, 1, 1),
    "dcgan_middle": ((1, 256, 8, 8), 128, (4, 4), 2, 1, 1, 1),
    "dcgan_output": ((4, 64, 32, 32), 3, (4, 4), 2, 1, 1, 1),
    "cyclegan_up": ((1, 128, 32, 32), 64, (3, 3), 2, 1, 1, 1),
    "fsrcnn_output": ((1, 56, 64, 64), 1, (9, 9), 3, 4, 1, 1),
    "dla_depthwise": ((1, 64, 64, 64), 64, (4, 4), 2, 1, 1, 64),
    "hifigan_up": ((1, 256, 100), 128, (16,), 8, 4, 1, 1),
    "encodec_up": ((1, 128, 600), 64, (10,), 5, 0, 1, 1),
    "tasnet_decoder": ((1, 512, 2000), 1, (16,), 8, 0, 1, 1),
    "bigvgan_filter": ((1, 96, 2048), 96, (12,), 2, 0, 1, 96),
    "vnet_up": ((1, 64, 8, 16, 16), 32, (2, 2, 2), 2, 0, 1, 1),
}
_TRAINED = (
    "resnet_stem resnet_3x3 resnet_shortcut regnet_groups mobilenet_depthwise "
    "efficientnet_depthwise lenet vit_patches deeplab_atrous dncnn_output"
)


def _onnx_window(rank: int, stride: int, padding: int) -> dict[str, Any]:
    return {"strides": [stride] * rank, "pads": [padding] * 2 * rank}


def _convolutions() -> Iterator[Case]:
    for name, (image, features, window, stride, padding, gap, groups) in _CONVOLUTIONS.items():
        rank, kernel = len(window), (features, image[1] // groups, *window)
        function = partial(
            lax.conv_general_dilated,
            window_strides=[stride] * rank,
            padding=[(padding, padding)] * rank,
            rhs_dilation=[gap] * rank,
            feature_group_count=groups,
        )
        attributes = _onnx_window(rank, stride, padding) | {"dilations": [gap] * rank}
        operands = Operand(image), Operand(kernel, is_weight=True)
        yield Case(name, operands, function, "Conv", attributes | {"group": groups})


def _conv_transpose(x, w, stride, padding, groups):
    inputs, outputs, *window = w.shape
    w = w.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
    w = np.flip(w.reshape(groups * outputs, -1, *window), range(2, x.ndim))
    ends, ones = [(size - 1 - padding,) * 2 for size in window], [1] * len(window)
    return lax.conv_general_dilated(x, w, ones, ends, [stride] * len(window), ones, None, groups)


def _transposed() -> Iterator[Case]:
    for name, (image, features, window, stride, padding, _, groups) in _TRANSPOSED.items():
        kernel = Operand((image[1], features // groups, *window), is_weight=True)
        function = partial(_conv_transpose, stride=stride, padding=padding, groups=groups)
        attributes = _onnx_window(len(window), stride, padding) | {"group": groups}
        yield Case(name, (Operand(image), kernel), function, "ConvTranspose", attributes)


def _gradient(name: str, function: Callable[..., Any], at: int, *operands: Operand) -> Case:
    """The gradient with respect to operand number `at`, given that of the result."""

    def backward(*arrays):
        *given, upstream = arrays
        vary = lambda x: function(*given[:at], x, *given[at + 1 :])  # noqa: E731
        return jax.vjp(vary, given[at])[1](upstream)

    types = [jax.ShapeDtypeStruct(x.shape, np.int32 if x.below else np.float32) for x in operands]
    return Case(name, (*operands, Operand(jax.eval_shape(function, *types).shape)), backward)


def _gradients() -> Iterator[Case]:
    """Channels-last, as Flax trains."""
    for name in _TRAINED.split():
        (batch, depth, *sides), features, window, stride, padding, gap, groups = _CONVOLUTIONS[name]
        forward = partial(
            lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding=[(padding, padding)] * 2,
            rhs_dilation=(gap, gap),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
        image = Operand((max(batch, 2), *sides, depth))
        kernel = Operand((*window, depth // groups, features))
        yield _gradient(f"{name}_input", forward, 0, image, kernel)
        yield _gradient(f"{name}_weights", forward, 1, image, kernel)
    upsample = partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    operands = Operand((4, 16, 16, 128)), Operand((4, 4, 128, 64))
    yield _gradient("dcgan_up_weights", upsample, 1, *operands)
    for name, image, size, padding, largest in (
        ("resnet_max_pool", (2, 112, 112, 64), 3, 1, True),
        ("vgg_max_pool", (8, 32, 32, 64), 2, 0, True),
        ("densenet_average_pool", (2, 56, 56, 128), 2, 0, False),
    ):
        pool = partial(_pool, size=size, stride=2, padding=padding, largest=largest, first=1)
        yield _gradient(name, pool, 0, Operand(image))
    yield _gradient(
        "embedding", lambda x, at: x[at], 0, Operand((8000, 256)), Operand((4096,), 8000)
    )


def _pool(x, size, stride, padding, largest, first=2):
    def spatial(value, other):
        return [value if first <= axis < first + x.ndim - 2 else other for axis in range(x.ndim)]

    motion = spatial(size, 1), spatial(stride, 1), spatial((padding, padding), (0, 0))
    if largest:
        return lax.reduce_window(x, -np.inf, lax.max, *motion)
    return lax.reduce_window(x, 0.0, lax.add, *motion) / size ** (x.ndim - 2)


def _pools() -> Iterator[Case]:
    for name, image, size, stride, padding, largest in (
        ("resnet_max", (1, 64, 112, 112), 3, 2, 1, True),
        ("googlenet_max", (1, 480, 14, 14), 3, 1, 1, True),
        ("vgg_max", (1, 128, 112, 112), 2, 2, 0, True),
        ("yolo_sppf", (1, 256, 20, 20), 5, 1, 2, True),
        ("yolo_spp", (1, 512, 19, 19), 13, 1, 6, True),
        ("centernet_peaks", (1, 80, 128, 128), 3, 1, 1, True),
        ("superpoint_peaks", (1, 1, 480, 640), 9, 1, 4, True),
        ("c3d_max", (1, 64, 16, 56, 56), 2, 2, 0, True),
        ("m5_max", (8, 128, 4000), 4, 4, 0, True),
        ("inception_average", (1, 288, 35, 35), 3, 1, 1, False),
        ("densenet_average", (1, 128, 56, 56), 2, 2, 0, False),
        ("resnet_average", (8, 2048, 7, 7), 7, 1, 0, False),
        ("pspnet_average", (1, 512, 60, 60), 10, 10, 0, False),
        ("box_filter", (1, 1, 352, 352), 31, 1, 15, False),
        ("autoformer_trend", (32, 64, 336), 25, 1, 12, False),
    ):
        rank = len(image) - 2
        attributes = _onnx_window(rank, stride, padding) | {"kernel_shape": [size] * rank}
        attributes |= {} if largest else {"count_include_pad": 1}
        function = partial(_pool, size=size, stride=stride, padding=padding, largest=largest)
        op_type = "MaxPool" if largest else "AveragePool"
        yield Case(name, (Operand(image),), function, op_type, attributes)


def _resizes() -> Iterator[Case]:
    for name, image, sides, mode in (
        ("yolo_nearest", (1, 256, 40, 40), (80, 80), "nearest"),
        ("fpn_nearest", (1, 256, 25, 38), (50, 75), "nearest"),
        ("hrnet_nearest", (1, 32, 8, 6), (64, 48), "nearest"),
        ("mask_shrink", (1, 8, 512, 512), (64, 64), "nearest"),
        ("unet_linear", (1, 64, 64, 64), (128, 128), "linear"),
        ("deeplab_logits", (1, 21, 33, 33), (257, 257), "linear"),
        ("photo_shrink", (1, 3, 480, 640), (224, 224), "linear"),
        ("audio_linear", (1, 80, 400), (3200,), "linear"),
        ("volume_linear", (1, 8, 16, 32, 32), (32, 64, 64), "linear"),
        ("vit_positions", (1, 384, 14, 14), (37, 37), "cubic"),
        ("photo_cubic", (1, 3, 128, 128), (512, 512), "cubic"),
    ):
        shape = (*image[:2], *sides)
        function = partial(jax.image.resize, shape=shape, method=mode, antialias=False)
        attributes = {"mode": mode, "nearest_mode": "round_prefer_ceil"}
        attributes |= {"cubic_coeff_a": -0.5, "exclude_outside": 1} if mode == "cubic" else {}
        # JAX interpolates by multiplying with dense matrices.
        settings, is_dense = (None, None, shape), mode != "nearest"
        yield Case(name, (Operand(image),), function, "Resize", attributes, settings, is_dense)


def _scans() -> Iterator[Case]:
    for name, shape, axis in (
        ("down_rows", (4096, 512), 0),
        ("along_rows", (512, 4096), 1),
        ("top_p", (1, 50257), 1),
        ("audio_phase", (1, 48000, 9), 1),
        ("detr_rows", (8, 100, 134), 1),
        ("detr_columns", (8, 100, 134), 2),
        ("nerf_rays", (4096, 64), 1),
        ("moe_slots", (8192, 8), 0),
        ("linear_attention", (8, 256, 32, 32), 1),
        ("spline_knots", (65536, 8), 1),
    ):
        function = partial(jnp.cumsum, axis=axis)
        yield Case(name, (Operand(shape),), function, "CumSum", {}, (axis,))
    yield Case("running_max", (Operand((64, 4096)),), partial(lax.cummax, axis=1))
    yield Case("returns", (Operand((1000, 256)),), partial(lax.cumsum, axis=0, reverse=True))


def _sorts() -> Iterator[Case]:
    for name, shape, k in (
        ("yolo_top", (1, 8400), 300),
        ("detr_top", (1, 27300), 100),
        ("rpn_top", (1, 182400), 2000),
        ("centernet_top", (80, 16384), 100),
        ("sampling_top", (1, 50257), 50),
        ("beam_top", (4, 32000), 8),
        ("imagenet_top", (64, 1000), 5),
        ("moe_top", (4096, 8), 2),
        ("deepseek_top", (1024, 256), 8),
        ("dgcnn_neighbours", (1024, 1024), 20),
        ("greedy_top", (16, 32000), 1),
        ("whole_row", (1, 8732), 8732),
    ):
        yield Case(name, (Operand(shape),), partial(lax.top_k, k=k), "TopK", {}, ([k],))
    for name, shape, function in (
        ("top_p_sort", (1, 50257), jnp.sort),
        ("scores_argsort", (25200,), jnp.argsort),
        ("nerf_sort", (1024, 192), jnp.sort),
        ("median_filter", (16384, 9), jnp.sort),
        ("quantiles", (1000, 64), partial(jnp.sort, axis=0)),
    ):
        yield Case(name, (Operand(shape),), function)
    yield Case("token_ids", (Operand((200000,), 50257),), jnp.sort)


def _gathers() -> Iterator[Case]:
    for name, table, indices, axis in (
        ("bert_embedding", (8000, 768), (512,), 0),
        ("dlrm_embedding", (100000, 16), (2048, 26), 0),
        ("swin_bias", (169, 3), (2401,), 0),
        ("mesh_vertices", (6890, 3), (13776, 3), 0),
        ("graph_edges", (2708, 64), (10556,), 0),
        ("lookup_table", (256,), (512, 512), 0),
        ("channel_shuffle", (1, 116, 28, 28), (116,), 1),
        ("vocabulary_subset", (64, 32000), (4000,), 1),
    ):
        operands = Operand(table), Operand(indices, table[axis])
        yield Case(name, operands, partial(jnp.take, axis=axis), "Gather", {"axis": axis})
    for name, table, indices, axis in (
        ("label_logits", (4096, 1000), (4096, 1), 1),
        ("deberta_positions", (12, 128, 512), (12, 128, 128), 2),
        ("mae_unshuffle", (8, 196, 512), (8, 196, 512), 1),
    ):
        operands = Operand(table), Operand(indices, table[axis])
        function = partial(jnp.take_along_axis, axis=axis)
        yield Case(name, operands, function, "GatherElements", {"axis": axis})
    operands = Operand((128, 128, 32)), Operand((20000, 2), 128)
    yield Case("point_features", operands, lambda x, at: x[at[:, 0], at[:, 1]], "GatherND")


def _scatter_rows(x, at, new, reduction):
    return getattr(x.at[tuple(at.T)], reduction)(new)


def _scatter_along(x, at, new, axis):
    places = list(jnp.indices(at.shape, sparse=True))
    places[axis] = at
    return x.at[tuple(places)].add(new)


def _scatters() -> Iterator[Case]:
    for name, table, count, depth, reduction in (
        ("graph_messages", (2708, 64), 10556, 1, "add"),
        ("pillar_max", (12000, 64), 30000, 1, "max"),
        ("histogram", (256,), 262144, 1, "add"),
        ("splat", (256, 256, 3), 65536, 2, "add"),
        ("moe_combine", (512, 1024), 1024, 1, "add"),
    ):
        at, new = Operand((count, depth), table[0]), Operand((count, *table[depth:]))
        function = partial(_scatter_rows, reduction=reduction)
        attributes = {"reduction": reduction}
        yield Case(name, (Operand(table), at, new), function, "ScatterND", attributes)
    for name, table, indices, axis in (
        ("pointer_generator", (32, 30000), (32, 400), 1),
        ("geometric_sum", (2708, 16), (10556, 16), 0),
        ("unpool", (64, 4096), (64, 1024), 1),
    ):
        operands = Operand(table), Operand(indices, table[axis]), Operand(indices)
        function, attributes = (
            partial(_scatter_along, axis=axis),
            {"axis": axis, "reduction": "add"},
        )
        yield Case(name, operands, function, "ScatterElements", attributes)


def _reductions() -> Iterator[Case]:
    functions = {"Sum": jnp.sum, "Mean": jnp.mean, "Max": jnp.max, "L2": jnp.linalg.vector_norm}
    for name, kind, shape, axes in (
        ("global_pool", "Mean", (8, 1280, 7, 7), (2, 3)),
        ("squeeze_excite", "Mean", (1, 96, 112, 112), (2, 3)),
        ("batch_statistics", "Mean", (32, 64, 28, 28), (0, 2, 3)),
        ("image_statistics", "Mean", (8, 224, 224, 3), (0, 1, 2)),
        ("sentence_pool", "Mean", (32, 128, 384), (1,)),
        ("bias_gradient", "Sum", (8192, 10), (0,)),
        ("grey_level", "Sum", (512, 512, 3), (2,)),
        ("loss", "Sum", (1 << 21,), (0,)),
        ("long_rows", "Mean", (3, 1 << 21), (1,)),
        ("pointnet_max", "Max", (4, 1024, 1024), (2,)),
        ("channel_max", "Max", (1, 256, 56, 56), (1,)),
        ("neighbour_max", "Max", (64, 1024, 20), (2,)),
        ("embedding_norm", "L2", (4096, 128), (1,)),
    ):
        function, attributes = partial(functions[kind], axis=axes), {"keepdims": 0}
        yield Case(name, (Operand(shape),), function, f"Reduce{kind}", attributes, (axes,))
    for name, shape, axis in (
        ("greedy_argmax", (8, 50257), 1),
        ("segmentation_argmax", (1, 21, 256, 256), 1),
        ("ctc_argmax", (2000, 32), 1),
        ("codebook_argmax", (1024, 1024), 1),
    ):
        function, attributes = partial(jnp.argmax, axis=axis), {"axis": axis, "keepdims": 0}
        yield Case(name, (Operand(shape),), function, "ArgMax", attributes)
    for name, shape, axis in (
        ("vocabulary_softmax", (8, 50257), 1),
        ("swin_softmax", (192, 49, 49), 2),
        ("yolo_dfl_softmax", (1, 16, 4, 8400), 1),
        ("anchor_softmax", (16800, 2), 1),
    ):
        function = partial(jax.nn.softmax, axis=axis)
        yield Case(name, (Operand(shape),), function, "Softmax", {"axis": axis})


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {
    "product": _products,
    "convolution": _convolutions,
    "transposed": _transposed,
    "gradient": _gradients,
    "pool": _pools,
    "resize": _resizes,
    "scan": _scans,
    "sort": _sorts,
    "gather": _gathers,
    "scatter": _scatters,
    "reduction": _reductions,
}


def cases() -> dict[str, Case]:
    """By `family/name`."""
    return {f"{family}/{case.name}": case for family, make in FAMILIES.items() for case in make()}
