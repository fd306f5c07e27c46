"""Builds any architecture of `transformers` small, with random weights, and finds it inputs.

Nothing here names an architecture: a configuration shrinks by the names of its fields, and the
inputs are the first guesses from the signature of `forward` on which eager runs.
"""

import dataclasses
import inspect
import itertools
import math
import re

import torch
import transformers
from torch.utils import _pytree as pytree

MAX_PARAMETERS = 40_000_000
BATCH, LENGTH, VOCABULARY, HEADS = 2, 12, 128, 2

_LAYERS = re.compile(
    r"(^|_)(num_(\w+_)?layers|n_(\w+_)?layers?|(en|de)coder_layers|[lxr]_layers)$"
    r"|^(layers|depth|num_blocks|resampler_depth|num_self_attends_per_block|num_layers_per_stack)$"
)
_KEPT = re.compile(r"feat_extract|shared_layers|nextn|mtp|dense_layers|(image|patch|kernel)_size")
_STAGES = re.compile(r"^(depths?|stage_numb_of_layers|num_block_repeats|block_sizes)$")
_HEAD_WIDTH = re.compile(
    r"head_dim$|dim_head$|^(d_kv|(mamba_)?d_head|kv_channels|attention_head_size)$"
)
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_(dim|hidden)|mlp_dim|feed_?forward|^d_?ff$|inner")
_WIDTH = re.compile(
    r"hidden_(size|dim)$|embed(ding)?_(dim|size)$|^(d_model|n_embd|dim|emb_dim|lru_width)$"
    r"|(projection|output|proj|project)_(dim|size)$|lora_rank$|^conv_dim$|^upsample_groups$"
)
_LIMITS = {
    re.compile(r"vocab_size(_per_layer_input|_base)?$|group_vocab$"): VOCABULARY,
    re.compile(r"experts_per_tok|^moe_(top)?k$|^top_k_experts$"): 2,
    re.compile(r"(num|n)_(local_|routed_)?experts$|zero_expert_num"): 4,
    re.compile(r"^((mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace)$"): 1,
    re.compile(r"^(mamba_)?chunk_size$|^sliding_window$"): 8,
    re.compile(r"^(mamba_d_state|(ssm_)?state_size|num_queries|index_topk)$"): 16,
    re.compile(r"^max_source_positions$"): 32,
    re.compile(r"^(max_position_embeddings|n_positions)$"): 4096,
}
_FILLS = {
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "top_k_experts"], 2),
    **dict.fromkeys(["num_experts", "n_routed_experts", "prediction_length"], 4),
    **dict.fromkeys(["head_dim", "moe_intermediate_size", "context_length"], 16),
    "n_shared_experts": 1,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 100, "<|extra_200|>": 101},
}


class NotBuiltError(Exception):
    pass


@dataclasses.dataclass
class _Scale:
    """None keeps the configuration's own."""

    layers: int | None
    width: int | None
    head_width: int | None = None
    #: Whether fields that have no default get a value.
    fills: bool = False


_SCALES = (
    _Scale(1, 32, 16),
    _Scale(1, 32, 16, fills=True),
    _Scale(1, 256),
    _Scale(2, 128, 64),
    _Scale(1, None),
    _Scale(None, 32, 16),
    _Scale(None, None),
)


def build(name):
    """A model in eval mode, and its keyword arguments."""
    default, problems = transformers.CONFIG_MAPPING[name](), []
    for scale in _SCALES:
        try:
            model = _random_model(_shrunk(default, scale))
            return model, _inputs(model)
        except Exception as error:
            problems.append(f"{type(error).__name__}: {str(error).strip()[:150]}")
    raise NotBuiltError(" | ".join(dict.fromkeys(problems)))


def tensors_of(output):
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def _shrunk(config, scale):
    fields = {each.name for each in dataclasses.fields(config) if not each.name.startswith("_")}
    old = {key: x for key, x in vars(config).items() if key in fields and x is not None}
    depth, new = getattr(config, "num_hidden_layers", None), {}
    has_depth = scale.layers and type(depth) is int
    kept = _layers_to_keep(old, depth, scale.layers) if has_depth else range(2)
    for key, value in old.items():
        if isinstance(value, transformers.PreTrainedConfig):
            new[key] = _shrunk(value, scale)
        elif scale.layers and _STAGES.match(key) and isinstance(value, list | tuple):
            # A second block has shifted windows.
            new[key] = type(value)(min(each, 1 + ("window_size" in old)) for each in value)
        elif scale.layers and _is_per_layer(key, value, depth):
            new[key] = type(value)(value[index] for index in kept)
        elif scale.layers and key == "depth_coefficient":
            new[key] = 1.0
        elif type(value) is not int or _KEPT.search(key):
            new[key] = value
        elif scale.layers and _LAYERS.search(key):
            new[key] = min(value, len(kept) if value == depth else scale.layers)
        elif key.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            new[key] = VOCABULARY - 1 - value % 61
        else:
            new[key] = _smaller(key, value, config, scale.width, scale.head_width)
    image, patch = old.get("image_size"), old.get("patch_size")
    if scale.width == 32 and type(image) is int and "depths" not in old:
        new["image_size"] = min(image, 4 * patch if type(patch) is int else 64)
    if scale.fills:
        new |= {key: value for key, value in _FILLS.items() if key in fields and key not in old}
    return type(config)(**new)


def _is_per_layer(key, value, depth):
    is_list = isinstance(value, list | tuple) and len(value) == depth
    return is_list and (depth > 4 or "layer" in key) and not key.startswith("conv_")


def _layers_to_keep(fields, depth, least):
    """The first layer of each kind. Two layers, if a rule may tell them apart."""
    lists = [value for key, value in fields.items() if _is_per_layer(key, value, depth)]
    kinds = [str([each[i] for each in lists if isinstance(each[i], str)]) for i in range(depth)]
    firsts = sorted({kinds.index(each) for each in kinds})
    has_rule = any(re.search("dense|sparse|period|interval|every", key) for key in fields)
    return firsts if len(firsts) > 1 else range(min(depth, 2 if has_rule else least))


def _smaller(key, value, config, width, head_width):
    for pattern, limit in _LIMITS.items():
        if pattern.search(key):
            return min(value, limit)
    if _INNER_WIDTH.search(key):
        return min(value, 48)
    if not width:
        return value
    if re.search(r"(key_value|kv)_heads$", key):
        return HEADS if value == getattr(config, "num_attention_heads", value) else 1
    if re.search(r"_heads?$", key):
        return HEADS * getattr(config, "mamba_expand" if "mamba" in key else "expand", 1)
    if key == "mamba_d_ssm":
        return width * config.mamba_expand
    if _HEAD_WIDTH.search(key):
        return min(value, head_width or value)
    return min(value, width) if _WIDTH.search(key) else value


def _random_model(config):
    with torch.device("meta"):
        outline = transformers.AutoModel.from_config(config)
    count = sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))
    if count > MAX_PARAMETERS:
        raise NotBuiltError(f"it has {count} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    for parameter in model.requires_grad_(False).parameters():
        # Biases start as zeros and scales as ones, which would hide a fault in either.
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def _inputs(model):
    problems = []
    for inputs in _guesses(model):
        try:
            outputs = tensors_of(model(**inputs))
        except Exception as error:
            problems.append(error)
            continue
        if outputs and not any(each.isnan().any() for each in outputs):
            return inputs
        problems.append(NotBuiltError("eager gives NaN or no tensor"))
    raise problems[0] if problems else NotBuiltError("no input is known for it")


def _guesses(model):
    """Keyword arguments to try: for the main input alone, then with others."""
    torch.manual_seed(0)
    parameters = inspect.signature(model.forward).parameters
    groups = [
        taken
        for group in _modalities(model.config)
        if (taken := [_taken(each, parameters) for each in group if next(iter(each)) in parameters])
    ]
    main = model.main_input_name
    groups.sort(key=lambda group: not any(main in each for each in group))
    extras = {"use_cache": False} if "use_cache" in parameters else {}
    if "decoder_input_ids" in parameters:
        extras["decoder_input_ids"] = torch.randint(3, 60, (BATCH, 5))
    for count in (1, 2, 3):
        for chosen in itertools.combinations(groups, count):
            for parts in itertools.islice(itertools.product(*chosen), 24):
                yield {key: value for part in (*parts, extras) for key, value in part.items()}


def _taken(inputs, parameters):
    return {key: value for key, value in inputs.items() if key in parameters}


def _modalities(config):
    """For each kind of data, the forms that it may take. The first key of each is its main one."""

    def setting(*keys, default=None):
        parts = [getattr(config, each, None) for each in config.sub_configs]
        parts.sort(key=lambda part: "text" in getattr(part, "model_type", "text"))
        found = (getattr(part, key, None) for key in keys for part in (config, *parts))
        return next((each for each in found if each is not None), default)

    def pair(size):
        return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)

    def masked(key, *shape, mask="attention_mask"):
        return {key: torch.randn(shape), mask: torch.ones(shape[:2], dtype=torch.long)}

    ids, mask = torch.randint(3, 60, (BATCH, LENGTH)), torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[1, -3:] = 0
    corners = torch.randint(0, 50, (BATCH, LENGTH, 2))
    text = {"input_ids": ids, "attention_mask": mask}
    codes = torch.randint(3, 60, (BATCH, LENGTH, setting("num_codebooks", default=1)))
    yield text, {**text, "bbox": torch.cat([corners, corners + 9], -1)}, {"input_ids": codes}

    channels = setting("num_channels", "in_channels", default=3)
    channels = channels if type(channels) is int else 3
    image, patch = pair(setting("image_size", default=64)), pair(setting("patch_size", default=16))
    frames = setting("num_frames", "frames_per_clip", default=2)
    patch_size = channels * math.prod(patch)
    grid = torch.tensor([[1, 4, 4]])
    patches = torch.randn(16, patch_size * setting("temporal_patch_size", default=1))
    grids = dict.fromkeys(("grid_thw", "image_grid_thw"), grid)
    yield (
        {"pixel_values": torch.randn(BATCH if max(image) < 256 else 1, channels, *image)},
        {"pixel_values": torch.randn(1, channels, 256, 256)},
        {"pixel_values": torch.randn(1, frames, channels, *image)},
        {"pixel_values_videos": torch.randn(1, frames, channels, *image)},
        {"pixel_values": patches, **grids},
        {"pixel_values": torch.randn(16, channels, *patch), **grids},
        {"hidden_states": patches, **grids},
        {
            **masked("pixel_values", BATCH, 16, patch_size, mask="pixel_attention_mask"),
            "spatial_shapes": torch.full((BATCH, 2), 4),
        },
    )

    bins = setting("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = bins or setting("input_feat_size", "input_dim", "feature_size", default=80)
    steps = 2 * setting("max_source_positions", default=32)
    features = {"input_features": torch.randn(BATCH, bins, steps)}
    yield (
        {"input_values": torch.randn(BATCH, 4000)},
        {"input_values": torch.randn(BATCH, setting("audio_channels", default=1), 6400)},
        {"input_values": torch.randn(1, setting("max_length", default=64), bins)},
        features,
        masked("input_features", BATCH, steps, bins),
        {**features, "input_features_mask": torch.ones(BATCH, steps, dtype=torch.long)},
        masked("input_features", BATCH, steps, bins, mask="input_features_mask"),
    )

    past = setting("context_length", default=32) + max(setting("lags_sequence", default=[0]))
    series = setting("num_input_channels")
    values = torch.randn(BATCH, past, *[series] if series else [])
    times = torch.randn(BATCH, past, setting("num_time_features", default=0))
    observed = torch.ones_like(values)
    yield ({"past_values": values, "past_observed_mask": observed, "past_time_features": times},)

    width = setting("hidden_size", default=32)
    if type(width) is int:
        keys = ("inputs_embeds", "hidden_states", "query_embeds")
        yield tuple({key: torch.randn(BATCH, LENGTH, width)} for key in keys)
