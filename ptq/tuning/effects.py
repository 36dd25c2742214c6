"""Measures the noise that each choice adds to the outputs, alone in a float model."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, partial
from typing import NamedTuple

from ptq.graph import FLOAT, DType, Form, Model, Operator, Tensor
from ptq.ops import Precision, Scale, spec_of
from ptq.ops.versions import select_kernel
from ptq.pipeline import Pipeline
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.progress import tracked
from ptq.recipe import LoadedRecipe, match_rules
from ptq.targets import load_target
from ptq.tuning.judge import Build, Judge
from ptq.tuning.space import Option, Space, Unit, activations
from ptq.tuning.start import Keys, Start, with_rules

_INT16_SHARE = 2.0**-14
"""Of int8's noise: steps that are 256 times finer, over twice the range."""


class _Place(NamedTuple):
    """Finds a tensor in each fold's models, which `prepare` may have made differently."""

    number: int
    kind: str
    is_output: bool
    position: int

    @classmethod
    def of(cls, tensor: Tensor, op: Operator) -> _Place:
        side = op.outputs if tensor in op.outputs else op.inputs
        return cls(op.number, op.kind, side is op.outputs, side.index(tensor))

    def tensor_in(self, model: Model) -> Tensor | None:
        for op in model.operators:
            if (op.number, op.kind) == (self.number, self.kind):
                return op.outputs[self.position] if self.is_output else op.input(self.position)
        return None


class Effects:
    """Noise over signal. The errors of different choices are independent, so they add up."""

    def __init__(self, space: Space, start: Start, judge: Judge) -> None:
        self._start, self._litert = start, load_target("litert")
        self._prepared = cache(lambda bench: self._pipeline(start.recipe, bench).model)
        self._uniform = cache(self._quantized_uniformly)
        probes: dict[Hashable, Build] = {}
        for unit in space.units:
            for option in unit.options:
                if any(precision.weights for precision in option):
                    probes[unit, _stored(option)] = partial(self._with_weights, unit, option)
                for op, precision in zip(unit.ops, option, strict=True):
                    for tensor in activations(op) if precision.activations else ():
                        assert precision.activations is not None
                        place, dtype = _Place.of(tensor, op), precision.activations
                        build = partial(self._with_activation, place, dtype)
                        probes.setdefault((origin(tensor), dtype), build)
        derived = [
            (tensor, DType.INT16)
            for graph in space.model.subgraphs
            for tensor in graph.tensors
            if (tensor, DType.INT8) in probes
        ]
        for key in derived:
            probes.pop(key, None)
        self._noise = {key: judge.effect(probes[key]) for key in tracked("Measuring", probes)}
        self._noise |= {key: _INT16_SHARE * self._noise[key[0], DType.INT8] for key in derived}

    def of_weights(self, unit: Unit, option: Option) -> float:
        return self._noise.get((unit, _stored(option)), 0)

    def of_activation(self, tensor: Tensor, dtype: DType) -> float:
        return self._noise.get((tensor, dtype), 0)

    def _pipeline(self, recipe: LoadedRecipe, bench: Cache) -> Pipeline:
        """For LiteRT, with float inputs and outputs, whatever the user's target is."""
        recipe, ends = recipe.model_copy(update={"strict": False}), DType.FLOAT32
        settings = match_rules(recipe, bench.model).settings
        return Pipeline(bench, Job(recipe, self._litert, ends, ends, settings))

    def _with_weights(self, unit: Unit, option: Option, bench: Cache) -> Model:
        rules: list[Keys] = [{"mode": "float"}]
        is_start = _stored(option) == _stored(unit.options[0])
        for op, precision in zip(unit.ops, _stored(option), strict=True):
            if precision.weights:
                # At the start, an operator may have methods of its own, from a selected rule.
                methods = {} if is_start else self._start.rule(precision).get("weights", {})
                form = {"dtype": precision.weights.value, "granularity": precision.granularity}
                select = {"index": op.number}
                rules.append({"select": select, "mode": precision.mode, "weights": methods | form})
        recipe = self._start.recipe
        return self._pipeline(with_rules(recipe, [*recipe.rules, *rules]), bench).quantize()[0]

    def _quantized_uniformly(self, dtype: DType, bench: Cache) -> Model:
        level = Precision("static", DType.INT8, activations=dtype)
        return self._pipeline(self._start.uniform(level), bench).quantize()[0]

    def _with_activation(self, place: _Place, dtype: DType, bench: Cache) -> Model:
        model = self._prepared(bench).copy()
        tensor, twin = place.tensor_in(model), place.tensor_in(self._uniform(dtype, bench))
        if tensor and twin and twin.form.is_quantized:
            _round(model, tensor, twin.form)
        return model


def origin(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a mere rearrangement. Rounding both adds noise only once."""
    while (op := tensor.producer) and spec_of(op).scale is Scale.SAME:
        source, *others = activations(op)
        if others != [tensor] or source.size != tensor.size or op.option("stride_w"):
            break
        tensor = source
    return tensor


def _stored(option: Option) -> Option:
    """The same weights, beside float activations."""
    return tuple(
        p._replace(mode="weight_only", activations=None) if p.mode != "dynamic" else p
        for p in option
    )


def _round(model: Model, tensor: Tensor, form: Form) -> None:
    """Sends a tensor through a QUANTIZE and a DEQUANTIZE."""
    graph = next(graph for graph in model.subgraphs if tensor in graph.tensors)
    narrow, twin = tensor.like("narrow", form), tensor.like("twin", FLOAT)
    if producer := tensor.producer:
        producer.outputs[producer.outputs.index(tensor)] = twin
        exact, rounded, at = twin, tensor, graph.operators.index(producer) + 1
    else:
        for reader in tensor.readers:
            reader.inputs = [twin if each is tensor else each for each in reader.inputs]
        exact, rounded, at = tensor, twin, 0
    pair = [Operator("QUANTIZE", [exact], [narrow]), Operator("DEQUANTIZE", [narrow], [rounded])]
    for op in pair:
        select_kernel(op)
    graph.operators[at:at] = pair
    graph.link()
