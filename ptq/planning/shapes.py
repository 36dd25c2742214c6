"""Fixes the free sizes of a model's inputs, and with them those of all that is computed from them.

A SHAPE operator then gives a constant, so the arithmetic behind it folds away.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from ptq.analysis.folding import fold_constants
from ptq.analysis.sizes import MEASURES, sized_tensors
from ptq.errors import RecipeError, listing, suggestion
from ptq.files import Scratch
from ptq.formats import read_model
from ptq.graph import Editor, Model, Operator, Subgraph, Tensor
from ptq.isolation import RuntimeFailure, isolated
from ptq.runtime.backends import backend_for, open_backend
from ptq.runtime.probes import exposed
from ptq.targets import Target
from ptq.text import listed, quoted

Shape = tuple[int, ...]
Shapes = dict[Tensor, Shape]

MAX_VALUES = 1 << 28
"""The most values in an input."""


def with_fixed_shapes(model: Model, named: Mapping[str, Shape], target: Target) -> Model:
    """The model, or a copy in which the `named` inputs, or all if the target asks, are fixed.

    Tensors keep their places and operators their numbers, so statistics and rules still hold.
    """
    if not (named or target.fixed_shapes):
        return model
    fixed = replace(model.copy(), path=None)
    inputs = _input_shapes(fixed, named, target)
    graphs = [
        entry.subgraph for entry in fixed.entries if inputs.keys() >= {*entry.subgraph.inputs}
    ]
    sized = {tensor for graph in graphs for tensor in sized_tensors(graph, fixed)}
    # Not every converter marks the free sizes of inner tensors.
    is_resized = any(tensor.shape != shape for tensor, shape in inputs.items())
    computed = (tensor for tensor in sized if tensor.producer and not tensor.is_constant)
    wanted = [tensor for tensor in computed if is_resized or not _is_stated(tensor)]
    measured = _measured(model, fixed, inputs, wanted) if wanted else {}
    for tensor, shape in (inputs | measured).items():
        tensor.shape, tensor.shape_signature, tensor.has_rank = shape, None, True
    for editor in map(Editor, graphs):
        for op in editor.graph.operators[:]:
            if _gives_constant(op, editor.graph) and op.operands[0] in sized:
                shape, [result] = op.operands[0].shape, op.outputs
                values = np.array(shape if op.kind == "SHAPE" else len(shape), result.dtype.numpy)
                result.buffer = Tensor.constant(result.name, values).buffer
                editor.erase(op)
    fold_constants(fixed)
    return fixed


def with_inputs_of(model: Model, other: Model) -> Model:
    """A copy of the model for loading samples: its inputs are fixed where the other's are."""
    model = model.copy()
    for ours, theirs in zip(model.entries, other.entries, strict=False):
        for name, tensor in ours.inputs.items():
            twin = theirs.inputs.get(name)
            if twin and -1 not in twin.open_shape and _fits(twin.shape, tensor):
                tensor.shape, tensor.shape_signature = twin.shape, None
    return model


def shape_notes(model: Model, named: Mapping[str, Shape], target: Target) -> list[str]:
    """A sentence on the inputs' shapes, if the recipe or the target fixes them."""
    inputs = (each for entry in model.entries for each in entry.inputs.items())
    shapes = (f"{quoted(name)} {list(t.shape)}" for name, t in inputs if -1 not in t.open_shape)
    is_asked = named or target.fixed_shapes
    return [f"Inputs of a fixed shape: {listed(dict.fromkeys(shapes))}."] if is_asked else []


def _input_shapes(model: Model, named: Mapping[str, Shape], target: Target) -> Shapes:
    """The shape of each input of the signatures that are to be fixed. Raises RecipeError."""
    found, problems = Shapes(), []
    for name, shape in named.items():
        try:
            found |= dict.fromkeys(_named_inputs(model, name, shape), shape)
        except RecipeError as error:
            problems.append(str(error))
    for entry in model.entries if not problems else ():
        given = [t for t in entry.inputs.values() if t in found]
        batch = next((found[t][0] for t in given if t.open_shape[:1] == (-1,)), 1)
        for name, tensor in entry.inputs.items() if given or target.fixed_shapes else ():
            # Converters store 1 for any free size, which is of use only for a batch.
            sizes = enumerate(zip(tensor.shape, tensor.open_shape, strict=True))
            unknown = [axis for axis, (stored, size) in sizes if (stored, size) == (1, -1)]
            has_batch = len(tensor.shape) > 1 and unknown[:1] == [0]
            if tensor in found or len(unknown) == has_batch:
                found.setdefault(tensor, (batch, *tensor.shape[1:]) if has_batch else tensor.shape)
            else:
                example = ",".join("N" if size < 0 else str(size) for size in tensor.open_shape)
                problems.append(
                    f"the input {quoted(name)} has free sizes; give --shape {name}={example}"
                )
    if problems:
        raise RecipeError(listing("the shapes of the inputs cannot be fixed", problems))
    return found


def _named_inputs(model: Model, name: str, shape: Shape) -> list[Tensor]:
    """The inputs that answer to a name and take the shape. An only input needs no name."""
    inputs = [each for entry in model.entries for each in entry.inputs.items()]
    keys = list(dict.fromkeys(key for key, _ in inputs))
    called = [t for key, t in inputs if name in (key, t.name) or (not name and len(keys) == 1)]
    if not called:
        raise RecipeError(f"no input is named {quoted(name)}; {suggestion(name, keys)}")
    if prod(shape) > MAX_VALUES:
        raise RecipeError(f"{list(shape)} has over {MAX_VALUES:,} values; give a smaller shape")
    if not (fitting := [tensor for tensor in called if _fits(shape, tensor)]):
        raise RecipeError(
            f"{list(shape)} does not fit the input {called[0]}, whose shape is "
            f"{list(called[0].open_shape)}; change only the free sizes, which show as -1"
        )
    return fitting


def _fits(shape: Shape, tensor: Tensor) -> bool:
    if len(shape) != len(tensor.shape):
        return False
    return all(wanted in (size, -1) for size, wanted in zip(shape, tensor.open_shape, strict=True))


def _is_stated(tensor: Tensor) -> bool:
    """Whether the file holds its whole shape. Those of custom operators' results it may omit."""
    is_omitted = not tensor.shape and tensor.producer and tensor.producer.custom_code
    return -1 not in tensor.open_shape and not is_omitted


def _gives_constant(op: Operator, graph: Subgraph) -> bool:
    """Whether its result is known once its input's shape is. An output needs its operator."""
    return op.kind in MEASURES and op.outputs[0] not in graph.outputs


def _measured(original: Model, model: Model, inputs: Shapes, wanted: list[Tensor]) -> Shapes:
    """The shapes of tensors of `model`, a copy of `original`, in a run on zeros."""
    places = {
        t: (g, n) for g, each in enumerate(model.subgraphs) for n, t in enumerate(each.tensors)
    }
    assert original.source is not None
    scratch = Scratch()
    path = original.path or scratch.put("model.tflite", original.source.read().data)
    fed = {places[tensor]: shape for tensor, shape in inputs.items()}
    try:
        found = dict(isolated(_run_on_zeros, path, fed, [places[tensor] for tensor in wanted]))
    except RuntimeFailure as failure:
        shapes = listed(f"{tensor} {list(shape)}" for tensor, shape in inputs.items())
        raise RecipeError(
            f"the float model does not run with the inputs {shapes} ({failure}); "
            "give other sizes with --shape"
        ) from None
    return {tensor: found[places[tensor]] for tensor in wanted}


_Place = tuple[int, int]
"""The numbers of a subgraph and of a tensor in it."""


def _run_on_zeros(
    path: Path, inputs: Mapping[_Place, Shape], wanted: list[_Place]
) -> Iterator[tuple[_Place, Shape]]:
    model = read_model(path)
    shapes = {model.subgraphs[g].tensors[n]: shape for (g, n), shape in inputs.items()}
    watched = {f"\n{g} {n}": model.subgraphs[g].tensors[n] for g, n in wanted}
    places = dict(zip(watched, wanted, strict=True))
    backend = open_backend(backend_for(model), exposed(model, watched), 1)
    for number, entry in enumerate(model.entries):
        if shapes.keys() >= {*entry.inputs.values()}:
            feed = {name: np.zeros(shapes[t], t.dtype.numpy) for name, t in entry.inputs.items()}
            found = backend.run(number, feed)
            yield from ((places[key], found[key].shape) for key in found if key in places)
