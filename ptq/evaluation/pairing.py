"""Finds the signatures, inputs and outputs of a float model in its quantized one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ptq.errors import ModelError
from ptq.graph import Array, Model, Signature, Tensor
from ptq.graph.descriptions import descriptions
from ptq.text import counted

_FIX = "give a float model and a quantized version of that same model"


@dataclass(frozen=True)
class Pairing:
    """The quantized model's entry, and its name for each of the float entry's tensors."""

    entry: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    shifts: dict[str, Array]
    """By the float entry's name: what makes an image input store each pixel as it is."""

    def feed(self, model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A sample of the float model, in the names and shapes of the quantized `model`."""
        tensors = model.entries[self.entry].inputs
        inputs = {**inputs, **{name: inputs[name] + shift for name, shift in self.shifts.items()}}
        return {new: _fitted(inputs[old], tensors[new]) for old, new in self.inputs.items()}


def pair_entry(float_model: Model, quantized: Model, entry: int) -> Pairing:
    ours, keys = float_model.entries[entry], [other.key for other in quantized.entries]
    if ours.key not in keys and len(keys) != len(float_model.entries):
        raise ModelError(f"the quantized model lacks the signature {ours.key!r}; {_FIX}")
    position = keys.index(ours.key) if ours.key in keys else entry
    theirs = quantized.entries[position]
    inputs, outputs = (_paired(side, ours, theirs) for side in ("input", "output"))
    floats = {old: theirs.inputs[new] for old, new in inputs.items() if ours.inputs[old].is_float}
    return Pairing(position, inputs, outputs, dict(_shifts(quantized, floats)))


def _shifts(model: Model, inputs: Mapping[str, Tensor]) -> Iterator[tuple[str, Array]]:
    """With a mean of 127.5, each real value lies between two levels. An app never rounds it."""
    described = descriptions(model)
    for name, tensor in inputs.items():
        said, form = described[tensor].normalization if tensor in described else None, tensor.form
        if said and said.stores_pixels(form):
            yield name, ((said.mean.mean() - form.zero) * form.step).astype("float32")


def _paired(side: str, ours: Signature, theirs: Signature) -> dict[str, str]:
    """By name; what is left by the tensor's name; and what is left then by position."""
    old, new = _in_graph_order(ours, side), _in_graph_order(theirs, side)
    if len(old) != len(new):
        raise ModelError(
            f"the float model has {counted(len(old), side)} and the quantized one "
            f"{len(new)}; {_FIX}"
        )
    found = {name: name for name in old if name in new}
    for by_tensor_name in (True, False):
        for name, tensor in old.items():
            free = (other for other in new if other not in found.values())
            fits = (other for other in free if not by_tensor_name or new[other].name == tensor.name)
            if name not in found and (other := next(fits, None)) is not None:
                found[name] = other
    for name, other in found.items():
        a, b = old[name], new[other]
        if a.size != b.size and _is_fixed(a) and _is_fixed(b):
            raise ModelError(
                f"the {side} {name!r} has the shape {list(a.shape)} in the float model and "
                f"{list(b.shape)} in the quantized one; {_FIX}"
            )
    return found


def _in_graph_order(entry: Signature, side: str) -> dict[str, Tensor]:
    graph = entry.subgraph
    named, order = (
        (entry.inputs, graph.inputs) if side == "input" else (entry.outputs, graph.outputs)
    )
    places = {tensor: place for place, tensor in enumerate(order)}
    return dict(sorted(named.items(), key=lambda item: places.get(item[1], len(places))))


def _is_fixed(tensor: Tensor) -> bool:
    return bool(tensor.shape) and -1 not in tensor.open_shape


def _fitted(values: Array, tensor: Tensor) -> Array:
    is_same_size = _is_fixed(tensor) and values.size == tensor.size
    return values.reshape(tensor.shape) if is_same_size else values
