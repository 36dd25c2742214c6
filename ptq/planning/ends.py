"""The model's inputs and outputs: their types, and the forms that calibration does not choose."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ptq.graph import FLOAT, DType, Form, Tensor
from ptq.graph.states import successor
from ptq.ops.seams import is_activation_form, signed
from ptq.planning.ids import Ids
from ptq.planning.job import Job
from ptq.planning.kv_caches import KVCaches
from ptq.planning.plan import Plan
from ptq.planning.ranges import Ranges, form_for
from ptq.planning.scales import Boundary
from ptq.planning.ties import Ties
from ptq.targets import Target
from ptq.text import quoted


class Ends:
    def __init__(self, ties: Ties, job: Job, ranges: Ranges) -> None:
        graphs, io = [entry.subgraph for entry in ties.model.entries], job.recipe.io
        inputs = [tensor for graph in graphs for tensor in graph.inputs]
        outputs = [tensor for graph in graphs for tensor in graph.outputs]
        self._ties = ties
        self.sides = (
            Side(inputs, job.inputs, io.inputs is not None, job.target),
            Side(outputs, job.outputs, io.outputs is not None, job.target),
        )
        fed_back = {output: job.inputs for output, _ in ties.fed_back}
        self.inputs = _integers(dict.fromkeys(inputs, job.inputs))
        self.outputs = _integers(dict.fromkeys(outputs, job.outputs) | fed_back)
        """Both hold the floats that become integers with a calibrated scale."""
        self.ids = Ids(ties.model, ties)
        self.ids.claim(self.inputs, self.outputs, job.target, ranges.stated)
        self.kv_caches = KVCaches(DType(job.recipe.kv_cache), ties, ranges.stated)

    def add_to(self, plan: Plan, ranges: Ranges) -> None:
        self.kv_caches.add_to(plan, ranges)
        self.ids.add_to(plan)
        for forms, side in zip((plan.inputs, plan.outputs), self.sides, strict=True):
            forms |= side.converted()

    def notes(self) -> list[str]:
        return self.kv_caches.notes() + self.ids.notes

    def unnamed_state(self, plan: Plan) -> Iterator[str]:
        """A note on integer ends that look like state, and whose bytes could not be copied back."""
        tied, pairs = {tensor for group in self._ties.states for tensor in group}, {}
        for entry in self._ties.model.entries:
            free = {
                name: t for name, t in entry.outputs.items() if t in plan.outputs and t not in tied
            }
            # The first input is the signal, even where an output has its shape.
            for name, tensor in entry.inputs.items():
                if (
                    tensor in plan.inputs
                    and tensor not in tied
                    and tensor is not entry.subgraph.inputs[0]
                ):
                    found = successor(tensor, free.values())
                    output = next((key for key in free if free[key] is found), None)
                    if output and plan.outputs[free.pop(output)] != plan.inputs[tensor]:
                        pairs[name] = output
        if pairs:
            listed = ", ".join(
                f"{quoted(name)}: {quoted(output)}" for name, output in pairs.items()
            )
            yield (
                "If you feed outputs back to inputs, name them in the recipe so that each pair "
                f"gets one scale, such as `state: {{{listed}}}`."
            )


def _integers(types: Boundary) -> Boundary:
    return {
        tensor: dtype for tensor, dtype in types.items() if tensor.is_float and dtype.is_integer
    }


@dataclass
class Side:
    """The inputs or the outputs of a model. Integer ones change only if they have to."""

    tensors: list[Tensor]
    dtype: DType
    is_stated: bool
    target: Target

    def converted(self) -> dict[Tensor, Form]:
        integers = (tensor for tensor in self.tensors if is_activation_form(tensor.form))
        return {
            tensor: _in_type(tensor.form, self.dtype)
            for tensor in integers
            if self.is_stated or tensor.dtype not in self.target.io
        }

    def __str__(self) -> str:
        forms = self.converted()
        reals = (t for t in self.tensors if t.is_float or t.form.is_quantized)
        types = (self.dtype if t.is_float or t in forms else t.dtype for t in reals)
        return " and ".join(dict.fromkeys(types)) or self.dtype


def _in_type(form: Form, dtype: DType) -> Form:
    if not dtype.is_integer:
        return FLOAT
    wanted, form = DType.INT8 if dtype is DType.UINT8 else dtype, signed(form)
    form = form if form.dtype is wanted else form_for(form.span, wanted)
    return form if dtype is wanted else Form.per_tensor(dtype, form.step, form.zero + 128)
