"""Stores KV caches in the type that the recipe's `kv_cache` names."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ptq.analysis.aliases import Aliases
from ptq.analysis.state import KVCache, kv_cache
from ptq.calibration import Measure, Range, Request
from ptq.errors import RecipeError
from ptq.graph import DType, Form, Tensor
from ptq.graph.forms import PLAIN
from ptq.ops import Role
from ptq.planning.algorithm import Operand, Plan, TensorTransformationParams, Transformation
from ptq.planning.job import Job
from ptq.planning.ranges import Ranges, form_for, union
from ptq.planning.subgraphs import SubgraphBoundary
from ptq.text import byte_size, counted

_HEADROOM = {DType.INT8: 1, DType.INT16: 4}
"""For values beyond those of the samples, where there are bits to spare."""


class KVCaches:
    def __init__(self, job: Job, aliases: Aliases, stated: Collection[Tensor]) -> None:
        self._dtype = dtype = DType(job.recipe.kv_cache)
        self._stated = stated
        if dtype.is_integer and dtype not in job.target.io:
            raise RecipeError(f"kv_cache: {job.target.name} takes no {dtype}; use another type")
        states = [] if dtype is DType.FLOAT32 else aliases.states
        self._caches = [found for state in states if (found := kv_cache(state, aliases.model))]
        self._others = len(states) - len(self._caches)
        if dtype is not DType.FLOAT32 and not self._caches:
            raise RecipeError(
                "kv_cache: the model has no float input that DYNAMIC_UPDATE_SLICE or "
                "odml.cache_update turns into an output; remove the key"
            )

    def requests(self) -> Iterator[Request[Measure]]:
        for cache in self._caches if self._dtype.is_integer else ():
            yield from (Request(Range, t) for t in self._seen(cache) if t not in self._stated)

    def add_to(self, plan: Plan, ranges: Ranges) -> None:
        for cache in self._caches:
            form = self._form(cache, ranges)
            for tensor in cache.tensors:
                (plan.outputs if tensor.producer else plan.inputs)[tensor] = form
            SubgraphBoundary(cache.slots, self._dtype).add_to(plan, form)
            for op in cache.writes:
                operands = [Operand(at, op.inputs[at], Role.DATA) for at in (0, 1)]
                operands.append(Operand(0, op.outputs[0], Role.DATA, is_output=True))
                plan.operators[op] = [
                    TensorTransformationParams(operand, Transformation.QUANTIZE, form)
                    for operand in operands
                ]

    def notes(self) -> list[str]:
        if not self._caches:
            return []
        size = sum(cache.tensors[0].size for cache in self._caches)
        sizes = " -> ".join(byte_size(dtype.nbytes(size)) for dtype in (DType.FLOAT32, self._dtype))
        rest = f"; {counted(self._others, 'other state')} left alone" * bool(self._others)
        return [f"kv_cache: {counted(len(self._caches), 'cache')} in {self._dtype}, {sizes}{rest}."]

    def _seen(self, cache: KVCache) -> list[Tensor]:
        """The tensors whose ranges decide the scale."""
        return [tensor for tensor in cache.tensors if tensor in self._stated] or cache.updates

    def _form(self, cache: KVCache, ranges: Ranges) -> Form:
        """Symmetric, since the caller starts with a cache of zero bytes."""
        if not self._dtype.is_integer:
            return PLAIN[self._dtype]
        seen = self._seen(cache)
        low, high = union(*(each.limits for each in map(ranges.of, seen) if each))
        room = 1 if seen[0] in self._stated else _HEADROOM[self._dtype]
        return form_for((room * low, room * high), self._dtype, symmetric=True)
