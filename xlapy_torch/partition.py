"""Splits a training graph into forward and backward, and chooses what passes between them.

Both stay graphs that PyTorch could run, as it does when it is the fallback.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.compile_utils import rand_ops
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten

#: Arguments that our gradient ops do not read, by position: results of their forward ops.
_UNREAD = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (4, 5),
    aten.max_pool2d_with_indices_backward.default: (7,),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ALIASES = (aten.alias.default, aten.detach.default)


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Cheap ops run again in the backward graph, where they fuse, so that less is saved."""
    _cut_unread(joint.graph)
    _save_draws_on_device(joint.graph)
    _recompute_rms_scales(joint.graph)
    with config.patch(cse=config.cse and not any(map(_is_unlisted_draw, joint.graph.nodes))):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
    _describe_repeated_draws(forward.graph)
    _describe_repeated_draws(backward.graph)
    _restore_unread(forward.graph)
    _restore_unread(backward.graph)
    _save_channels_last(forward.graph, backward.graph, num_fwd_outputs)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _is_unlisted_draw(node: Node) -> bool:
    """PyTorch's list of random ops lacks some, such as `randn_like`, and it would merge two."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_attention = "attention" in str(node.target)  # It has the tag for its dropout.
    return is_random and not is_attention and node.target.overloadpacket not in rand_ops


def _save_draws_on_device(joint: Graph) -> None:
    """PyTorch can repeat a checkpoint's random op only on its own kinds of device."""
    for node in joint.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            results = list(node.users) if isinstance(node.meta["val"], tuple | list) else [node]
            if "recompute" in node.meta and tree_leaves(node.meta["val"])[0].device.type == "xlapy":
                del node.meta["recompute"]
                for each in results:
                    each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _recompute_rms_scales(joint: Graph) -> None:
    """On the CPU, PyTorch spells an RMS norm out. It is one op again only if no step is saved."""
    for scale in joint.find_nodes(op="call_function", target=aten.rsqrt.default):
        steps = [scale]
        for op in (aten.add, aten.mean, aten.pow):
            steps.append(steps[-1].args[0])
            if getattr(getattr(steps[-1], "target", None), "overloadpacket", None) is not op:
                break
        else:
            for each in (*steps, *[x for x in scale.users if x.target in _ALIASES]):
                each.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _describe_repeated_draws(graph: Graph) -> None:
    """The partitioner wraps the random ops of a checkpoint in nodes that have no fake value."""
    for node in graph.nodes:
        if node.target in (run_and_save_rng_state, run_with_rng_state):
            fakes = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            with torch._guards.detect_fake_mode():
                node.meta["val"] = node.target(*fakes[0], **fakes[1])


def _cut_unread(joint: Graph) -> None:
    """So that the forward graph need not compute them. A note says how to do so again."""
    for node in joint.nodes:
        items = [_unaliased(node.args[at]) for at in _UNREAD.get(node.target, ())]
        if not items or any(each.target is not operator.getitem for each in items):
            continue
        producer = items[0].args[0]
        if set(producer.all_input_nodes) <= set(node.all_input_nodes):
            places = {each: at for at, each in enumerate(_leaves(node)) if isinstance(each, Node)}
            node.meta["unread"] = producer, places, [each.args[1] for each in items]
            for at in _UNREAD[node.target]:
                node.update_arg(at, None)


def _unaliased(node: Node) -> Node:
    return _unaliased(node.args[0]) if node.target in _ALIASES else node


def _leaves(node: Node) -> list[Any]:
    return [*node.args, *node.kwargs.values()]


def _restore_unread(graph: Graph) -> None:
    """The forward op runs again just before its gradient. To us that is dead code."""
    for node in [each for each in graph.nodes if "unread" in each.meta]:
        producer, places, results = node.meta.pop("unread")
        copies = {each: _leaves(node)[at] for each, at in places.items()}
        with graph.inserting_before(node):
            again = graph.node_copy(producer, copies.__getitem__)
            for at, result in zip(_UNREAD[node.target], results):
                item = graph.call_function(operator.getitem, (again, result))
                item.meta["val"] = again.meta["val"][result]
                node.update_arg(at, item)


def _images(forward: Graph) -> set[Node]:
    """The results of convolutions, and of the ops after them that leave the axes in place."""
    found: set[Node] = set()
    for node in forward.nodes:
        moves_axes = getattr(node.target, "is_view", False) and node.target not in _ALIASES
        follows = not (moves_axes or found.isdisjoint(node.all_input_nodes))
        # Of several results, as a batch norm has, the image is the first.
        fake = next(iter(tree_leaves(node.meta.get("val"))), None)
        has_rank = isinstance(fake, torch.Tensor) and fake.ndim in _CHANNELS_LAST
        if has_rank and (follows or node.target is aten.convolution.default):
            found.add(node)
    return found


def _save_channels_last(forward: Graph, backward: Graph, result_count: int) -> None:
    """Both graphs hold images channels-last, so those then cross with no transposes."""
    images, output = _images(forward), forward.output_node()
    results = list(output.args[0])
    parameters = {each.name: each for each in backward.find_nodes(op="placeholder")}
    for at, saved in enumerate(results[result_count:], result_count):
        is_own = saved in images and saved not in results[:result_count]
        if not (is_own and saved.name in parameters and saved.meta["val"].is_contiguous()):
            continue
        plain, parameter = saved.meta["val"], parameters[saved.name]
        with forward.inserting_before(output):
            results[at] = _clone(saved, plain, _CHANNELS_LAST[plain.ndim])
        with backward.inserting_before(next(x for x in backward.nodes if x.op != "placeholder")):
            back = _clone(parameter, plain, torch.contiguous_format)
        parameter.replace_all_uses_with(back, lambda user, back=back: user is not back)
        parameter.meta["val"] = results[at].meta["val"]
    output.update_arg(0, tuple(results))


def _clone(node: Node, fake: Any, memory_format: torch.memory_format) -> Node:
    copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": memory_format})
    with fake.fake_mode:
        copy.meta["val"] = fake.clone(memory_format=memory_format)
    return copy
