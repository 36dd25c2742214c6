"""The names that LiteRT-LM gives a model's inputs, and what each layer of a transformer is for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

from ptq.graph import Model, Operator, Tensor
from ptq.ops import weights_of
from ptq.ops.precision import is_stored

DECODE, PREFILL, LOGITS = "decode", "prefill", "logits"
TOKENS = ("tokens", "token_ids", "input_ids", "input_tokens")
POSITIONS = ("input_pos", "positions", "position_ids")
PADDING_MASKS = ("attention_mask", "valid_mask")
"""1 for each token, and 0 for padding."""
LOCAL_MASKS = ("local_mask", "attn_mask_local", "local_attn_mask")
GLOBAL_MASKS = ("mask", "attn_mask")
MASKS = (*GLOBAL_MASKS, *LOCAL_MASKS)
PARAMETERS = "param_tensor"
"""Holds the positions of the new tokens, as [start, end, end]."""
FIRST_POSITION = "time_step"
EMBEDDERS = {"embeddings": "embedder", "per_layer_embeddings": "per_layer_embedder"}
"""Inputs that another section computes from the tokens, and that section."""
FED = {*TOKENS, *POSITIONS, *PADDING_MASKS, *MASKS, PARAMETERS, FIRST_POSITION, *EMBEDDERS}
"""The inputs that the runtime fills."""
AUXILIARY = "aux"
"""With split caches, the section that makes masks and rotary encodings, and writes the caches."""


LayerRole = Literal["embedding", "attention", "feed_forward", "head"]


def find_roles(model: Model) -> dict[Operator, LayerRole]:
    """The role of each layer. In a model without attention, only embeddings have one."""
    weights = {op: each for op in model.operators for each in weights_of(op)[:1]}
    layers = {op: each for op, each in weights.items() if each.input is not None}
    lookups = {op for op, each in weights.items() if each.is_lookup} - {*position_lookups(model)}
    roles: dict[Operator, LayerRole] = dict.fromkeys(lookups, "embedding")
    products = [op for op in model.operators if _attends(op, model)]
    near = _nearest(products, _before, layers) | _nearest(products, _after, layers)
    # Prefill ends at the last keys and values, so only their twins in decode meet a product.
    attention = {layers[op].tensor.buffer for op in near}
    if not attention:
        return roles
    for op, each in layers.items():
        roles[op] = "attention" if each.tensor.buffer in attention else "feed_forward"
    # A layer that writes a recurrent state gives an output too, but later layers read it.
    inputs = [each.input for each in layers.values()]
    inner = {
        layers[op].tensor.buffer for op in _nearest([Operator("", inputs, [])], _before, layers)
    }
    for output in (tensor for entry in model.entries for tensor in entry.outputs.values()):
        last = _nearest([Operator("", [output], [])], _before, layers)
        if len(last) == 1 and layers[op := last.pop()].tensor.buffer not in attention | inner:
            roles[op] = "head"
    return roles


def position_lookups(model: Model) -> list[Operator]:
    """Lookups by position alone, as of the sines and cosines of rotary encodings."""
    by_position: set[Tensor] = {
        tensor for e in model.entries for name, tensor in e.inputs.items() if name in POSITIONS
    }
    found = []
    for op in model.operators:
        variable = {tensor for tensor in op.operands if tensor.size and not is_stored(tensor)}
        if variable and variable <= by_position:
            by_position.update(op.outputs)
            found += [op for each in weights_of(op)[:1] if each.is_lookup]
    return found


def may_hold_tokens(tensor: Tensor) -> bool:
    """Whether it is neither a single vector nor the feature map of a convolution."""
    if not tensor.shape or tensor.size == tensor.shape[-1]:
        return False
    while len(tensor.shape) == 4:
        op = tensor.producer
        if op is None or op.option("stride_w") is not None:
            return False
        sources = [each for each in op.operands if each.is_float and not each.is_constant]
        if op.kind == "BATCH_MATMUL" or not sources:
            break
        tensor = max(sources, key=lambda each: each.size)
    return True


def _attends(op: Operator, model: Model) -> bool:
    """Whether it multiplies two activations as matrices, itself or in a subgraph that it calls."""
    inner = [each for index in op.callees for each in model.subgraphs[index].operators]
    return any(
        each.kind == "BATCH_MATMUL" and not any(map(is_stored, each.operands))
        for each in (op, *inner)
    )


def _before(op: Operator) -> Iterable[Operator]:
    return (tensor.producer for tensor in op.operands if tensor.producer)


def _after(op: Operator) -> Iterable[Operator]:
    return (reader for tensor in op.outputs for reader in tensor.readers)


def _nearest(
    starts: list[Operator],
    neighbours: Callable[[Operator], Iterable[Operator]],
    layers: Iterable[Operator],
) -> set[Operator]:
    """The first of the `layers` on each path from the `starts`."""
    seen, waiting, stops = set(starts), list(starts), set(layers)
    while waiting:
        fresh = set(neighbours(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh - stops
    return seen & stops
