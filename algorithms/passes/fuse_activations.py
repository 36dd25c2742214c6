"""Lets the operator before a RELU do its clamping, where the target's own RELU is slow."""

from ptq.plugin import DType, Editor, Model, Operator, Pass, PassContext, Rewrite, Status

from ._lowering import listed

_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_HOSTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "MAX_POOL_2D")
"""Every runtime honours their `fused_activation_function`, in every precision."""


class FuseActivations(Pass):
    keeps_activations = True

    def matches(self, model: Model, context: PassContext) -> bool:
        return any(_fused(op, model, context) for op in model.operators)

    def run(self, model: Model, context: PassContext) -> Rewrite:
        gone = []
        for editor in map(Editor, model.subgraphs):
            for op in list(editor.graph.operators):
                if (fused := _fused(op, model, context)) and (host := op.operands[0].producer):
                    editor.erase(op)
                    editor.replace(host, fused)
                    gone.append(op)
        return Rewrite(f"For speed, fused into the operator before: {listed(gone)}.")


def _fused(op: Operator, model: Model, context: PassContext) -> Operator | None:
    """The operator before `op`, doing the work of both."""
    if op.kind not in _ACTIVATIONS or not op.operands[0].is_float:
        return None
    between = op.operands[0]
    host = between.producer
    if host is None or host.kind not in _HOSTS or host.options is None:
        return None
    if host.option("fused_activation_function") != "NONE" or between.readers != [op]:
        return None
    if context.status(op) is not Status.SLOW or context.is_named(op) or between in context.keep:
        return None
    if any(between in graph.outputs for graph in model.subgraphs):
        return None
    fused = host.rewired(host.inputs[:], op.outputs[:])
    fused.options = host.options.replace(fused_activation_function=op.kind)
    is_int8 = context.asked(op).activations is DType.INT8
    return fused if is_int8 and context.status(fused) <= context.status(host) else None
