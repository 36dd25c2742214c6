"""Builds the quantized graph from a plan. It knows no algorithm.

Each tensor is produced in one form. Readers say which form they want, and each other form is made
once, by one conversion, so there is never a pair of conversions to cancel. The conversions that a
file came with are no exception: they only say in which form their result is produced.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ptq.analysis.folding import (
    has_half_constants,
    is_cheaper_computed,
    is_folded,
    maker_of,
    sparse_source,
)
from ptq.analysis.prequantized import is_conversion, signed
from ptq.analysis.state import CACHE_UPDATE
from ptq.analysis.structure import computes_in_integers
from ptq.formats.reader import kept_places
from ptq.graph import FLOAT, Buffer, DType, Form, Model, Operator, Signature, Subgraph, Tensor
from ptq.graph.buffers import Computed
from ptq.graph.calls import callees_of, keep_subgraphs
from ptq.graph.forms import HALVES, PLAIN
from ptq.ops import bias_of
from ptq.ops.versions import select_kernel
from ptq.planning.algorithm import Plan, TensorTransformationParams, Transformation

_SCALE_ATTRIBUTES = {
    CACHE_UPDATE: {3: "scale_k", 4: "scale_v"},
    b"odml.runtime_bmm": {1: "scale"},
}
"""For composites whose GPU kernels take the scale of an input from an attribute, its name."""


def transform(model: Model, plan: Plan) -> Model:
    """The quantized model that a plan describes. The given one is left as it is."""
    buffers: dict[object, Buffer] = {}
    rewrites = {graph: _Rewrite(graph, plan, buffers) for graph in model.subgraphs}
    signatures = [rewrites[old.subgraph].signature(old) for old in model.signatures]
    graphs = [rewrite.result for rewrite in rewrites.values()]
    result = replace(model, subgraphs=graphs, signatures=signatures, source=None, path=None)
    # Nothing calls the initializer of frozen variables any more, and nothing is left in it.
    used = {
        0,
        *callees_of(result, result.operators),
        *(graphs.index(s.subgraph) for s in signatures),
    }
    keep_subgraphs(result, [n for n, graph in enumerate(graphs) if n in used or graph.tensors])
    return result


class _Rewrite:
    def __init__(self, graph: Subgraph, plan: Plan, buffers: dict[object, Buffer]) -> None:
        self._plan, self._buffers = plan, buffers
        self._operators: list[Operator] = []
        self._produced: dict[Tensor, Tensor] = {}
        self._versions: dict[object, Tensor] = {}
        self._unfolded: dict[Operator, list[Tensor]] = {}
        self._owners: dict[Tensor, Tensor] = {}
        self._names = {tensor.name for tensor in graph.tensors}
        # The form in which a tensor bears its own name; by default, the first that is made.
        self._named = {tensor: plan.outputs.get(tensor, tensor.form) for tensor in graph.outputs}
        self._named |= {tensor: plan.inputs.get(tensor, tensor.form) for tensor in graph.inputs}
        self._io = set(self._named)

        self._inputs = {t: self._produce(t, self._named[t]) for t in graph.inputs}
        for op in graph.operators:
            if is_conversion(op):
                self._pass_on(op.operands[0], op.outputs[0])
            elif not is_folded(op):
                self._rewrite(op)
        self._outputs = {t: self._output(t, plan.outputs.get(t, t.form)) for t in graph.outputs}
        self.result = Subgraph(
            graph.name,
            [self._inputs[tensor] for tensor in graph.inputs],
            [self._outputs[tensor] for tensor in graph.outputs],
            self._operators,
            debug_metadata_index=graph.debug_metadata_index,
        )

    def signature(self, old: Signature) -> Signature:
        inputs = {name: self._inputs[tensor] for name, tensor in old.inputs.items()}
        outputs = {name: self._outputs[tensor] for name, tensor in old.outputs.items()}
        return Signature(old.key, self.result, inputs, outputs)

    def _pass_on(self, source: Tensor, result: Tensor) -> None:
        if result.is_float:
            self._produced[result] = self._source(source)
        else:
            is_as_it_was = self._source(source).form == result.form
            form = result.form if is_as_it_was else signed(result.form)
            self._produced[result] = self._read(source, form)

    def _output(self, tensor: Tensor, form: Form) -> Tensor:
        """Where a conversion fell away, the tensor before it becomes the output, if it is free."""
        new = self._read(tensor, form)
        if (owner := self._owners[new]) is tensor:
            return new
        if owner in self._io and self._named[owner] == form:
            new = self._versions[tensor, form, None] = self._convert(new, self._new(tensor, form))
        new.name, self._owners[new] = tensor.name, tensor
        return new

    def _rewrite(self, op: Operator) -> None:
        wanted = {
            (params.operand.is_output, params.operand.position): params
            for params in self._plan.operators.get(op, ())
        }
        count = max([len(op.inputs), *(at + 1 for is_output, at in wanted if not is_output)])
        # Beside integers, kernels and XNNPACK want float constants as such, not from float16.
        is_integer = any(params.form.is_quantized for params in wanted.values())
        inputs = [
            self._operand(op.input(at), wanted.get((False, at)), is_integer) for at in range(count)
        ]
        while len(inputs) > len(op.inputs) and inputs[-1] is None:
            inputs.pop()
        outputs = [
            self._produce(tensor, _integer_form(wanted.get((True, at))) or tensor.form)
            for at, tensor in enumerate(op.outputs)
        ]
        inner = [self._read(t, t.form) for t in self._plan.intermediates.get(op, op.intermediates)]
        new = op.rewired(inputs, outputs, inner)
        if computes_in_integers(op):
            self._operators.append(new)  # Other options would change its results.
        else:
            self._emit(new)

    def _emit(self, op: Operator) -> None:
        select_kernel(op)
        _state_scales(op)
        self._operators.append(op)

    def _operand(
        self, old: Tensor | None, params: TensorTransformationParams | None, is_integer: bool
    ) -> Tensor | None:
        tensor = params.operand.tensor if params else old
        if tensor is None:
            return None
        if params is None or params.transformation is Transformation.NO_QUANTIZE:
            as_values = tensor.buffer if is_integer and maker_of(tensor) else None
            return self._read(tensor, tensor.form, as_values)
        narrow = self._read(tensor, params.form, params.stored)
        if params.transformation is Transformation.QUANTIZE:
            return narrow
        if (narrow, FLOAT) not in self._versions:
            self._versions[narrow, FLOAT] = self._convert(narrow, self._new(tensor, FLOAT))
        return self._versions[narrow, FLOAT]

    def _produce(self, tensor: Tensor, form: Form) -> Tensor:
        new = self._produced[tensor] = self._versions[tensor, form, None] = self._new(tensor, form)
        return new

    def _source(self, tensor: Tensor) -> Tensor:
        # State tensors and scratch space have no producer.
        return self._produced.get(tensor) or self._produce(tensor, tensor.form)

    def _read(self, tensor: Tensor, form: Form, stored: Buffer | None = None) -> Tensor:
        key = tensor, form, stored
        if (found := self._versions.get(key)) is None:
            found = self._versions[key] = self._make(tensor, form, stored)
        return found

    def _make(self, tensor: Tensor, form: Form, stored: Buffer | None) -> Tensor:
        if tensor.is_constant and tensor not in self._produced:
            return self._constant(tensor, form, stored)
        source = self._source(tensor)
        if source.form == form:
            return source
        if (source.dtype in HALVES or form.dtype in HALVES) and FLOAT not in (source.form, form):
            source = self._read(tensor, FLOAT)
        # Every runtime converts between uint8 and int8, and that step is exact.
        for one, other in ((source.form, form), (form, source.form)):
            if one.dtype is DType.UINT8 and other != signed(one):
                source = self._read(tensor, signed(one))
                break
        if (source.dtype, form.dtype) in self._plan.through_float:
            source = self._read(tensor, FLOAT)
        return self._convert(source, self._new(tensor, form))

    def _convert(self, source: Tensor, result: Tensor) -> Tensor:
        if (source.dtype in HALVES or result.dtype in HALVES) and not source.is_constant:
            self._emit(Operator("CAST", [source], [result]))
        else:
            kind = "DEQUANTIZE" if result.is_float else "QUANTIZE"
            self._emit(Operator(kind, [source], [result]))
        return result

    def _constant(self, tensor: Tensor, form: Form, stored: Buffer | None) -> Tensor:
        new = self._new(tensor, form)
        if stored is None and form == tensor.form:
            if (op := maker_of(tensor)) and (is_cheaper_computed(tensor) or _is_half_bias(tensor)):
                return self._computed(op, tensor, new)
            new.buffer, new.sparsity = tensor.buffer, tensor.sparsity
        elif stored is None and tensor in self._plan.sparse and (old := sparse_source(tensor)):
            kept = Tensor.constant(
                old.name, form.encode(tensor.stored()).flat[kept_places(old)], form
            )
            kept.shape, kept.sparsity = old.shape, old.sparsity
            self._operators.append(Operator("DENSIFY", [kept], [new]))
        else:
            key = tensor.buffer, tensor.shape, form
            new.buffer = stored or self._buffers.setdefault(key, tensor.encoded(form))
        if form.block_size:
            scales = form.scale.astype(np.float16, copy=False)
            fresh = Computed.whole(scales.nbytes, lambda: scales.view(np.uint8))
            shape = (*tensor.shape[:-1], tensor.shape[-1] // form.block_size)
            buffer = self._buffers.setdefault(form, fresh)
            new.block_scales = Tensor(f"{new.name}_scales", shape, PLAIN[DType.FLOAT16], buffer)
        return new

    def _computed(self, op: Operator, tensor: Tensor, new: Tensor) -> Tensor:
        """Writes a folded operator again, once for all its outputs, and returns this one."""
        position = [each.buffer for each in op.outputs].index(tensor.buffer)
        if op not in self._unfolded:
            inputs = [source and self._read(source, source.form) for source in op.inputs]
            self._unfolded[op] = outputs = [each.like(each.name, each.form) for each in op.outputs]
            outputs[position] = new
            self._operators.append(op.rewired(inputs, outputs))
        return self._unfolded[op][position]

    def _new(self, tensor: Tensor, form: Form) -> Tensor:
        name = tensor.name
        if self._named.setdefault(tensor, form) != form:
            name = f"{name}_{form.dtype}"
            while name in self._names:
                name += "_"
            self._names.add(name)
        new = tensor.like(name, form)
        self._owners[new] = tensor
        new.is_variable, new.variant_tensors = tensor.is_variable, tensor.variant_tensors
        return new


def _is_half_bias(tensor: Tensor) -> bool:
    """Whether a bias is float16 like its weights. Some runtimes misread a float32 one there."""
    return any(
        bias_of(op) is tensor and has_half_constants(op) and is_cheaper_computed(op.operands[1])
        for op in tensor.readers
    )


def _integer_form(params: TensorTransformationParams | None) -> Form | None:
    return params.form if params and params.transformation is Transformation.QUANTIZE else None


def _state_scales(op: Operator) -> None:
    names = _SCALE_ATTRIBUTES.get(op.option("name"), {})
    inputs = {name: op.input(position) for position, name in names.items()}
    scales = {name: t.form.step for name, t in inputs.items() if t and t.form.is_quantized}
    if op.options and scales:
        op.options = op.options.with_attributes(scales)
