"""Turns a model into a checked ONNX model, or lists all that stands in the way."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np
from onnx import ModelProto, checker, helper, shape_inference

from ptq.errors import ModelError, listing
from ptq.export.onnx import elementwise, movement, reductions, weighted, windows
from ptq.export.onnx.graph import Graph, Inexpressible, described, plain
from ptq.graph import Model, Operator, Signature, Tensor
from ptq.ops import CONVERSIONS, OPERATORS, Scale, data_inputs, data_outputs, spec_of
from ptq.progress import tracked
from ptq.targets.keys import OnnxKeys
from ptq.text import byte_size, printable

CONVERTERS = {
    kind: converter
    for family in (elementwise, movement, reductions, weighted, windows)
    for kind, converter in family.CONVERTERS.items()
}
"""The converters, by the name of a built-in operator or the code of a custom one."""

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)
"""What a converter raises on operands or options that no kernel would take either."""


def to_onnx(model: Model, style: OnnxKeys | None = None) -> ModelProto:
    style = style or OnnxKeys()
    entry, *others = (model.copy() if style.fixed_shapes else model).entries
    problems = _Problems()
    if others:
        keys = ", ".join(repr(signature.key) for signature in model.entries)
        problems.add("an ONNX model has one entry point; keep one signature", keys)
    proto = ModelProto(producer_name="ptq", producer_version=version("ptq"))
    g = _converted(proto, entry, style, problems)
    problems.raise_all()
    proto.opset_import.add(version=g.opset)
    proto.ir_version = helper.find_min_ir_version_for(proto.opset_import)
    _check(proto)
    if style.fixed_shapes:
        _infer_outputs(proto)
    # The shapes inside were there to be checked. Runtimes infer them.
    del proto.graph.value_info[:]
    return proto


def _converted(
    proto: ModelProto, entry: Signature, style: OnnxKeys, problems: "_Problems"
) -> Graph:
    source = entry.subgraph
    proto.graph.name = entry.key or source.name or "main"
    g = Graph(proto.graph, source, [*entry.inputs, *entry.outputs], style)
    for name, tensor in _in_order(entry.inputs, source.inputs):
        g.hold(tensor, name)
        with problems.noting(f"input {name!r}"):
            if style.fixed_shapes:
                _fix_shape(tensor)
            _declare(proto, "input", name, tensor)
    for op in tracked("Exporting", source.operators):
        g.scope = f"{op.kind.lower()}_{op.number}"
        for tensor in op.outputs:
            g.hold(tensor, g.scope)  # Stands in if the operator fails, so its readers are tried.
        with problems.noting(f"#{op.number}", op.custom_code or op.kind):
            _convert(g, op)
    for name, tensor in _in_order(entry.outputs, source.outputs):
        g.scope = name
        with problems.noting(f"output {name!r}"):
            _declare(proto, "output", name, tensor)
            if name not in entry.inputs:
                proto.graph.node.append(helper.make_node("Identity", [g.stored(tensor)], [name]))
            elif entry.inputs[name] is not tensor:
                raise Inexpressible("an input has the same name, which ONNX forbids; rename one")
    return g


def _fix_shape(tensor: Tensor) -> None:
    """A 1 is what converters store for any free size, and only for a batch is it of use."""
    for axis, (size, stated) in enumerate(zip(tensor.shape, tensor.open_shape, strict=True)):
        if axis and stated < 0 and size == 1:
            raise Inexpressible(
                f"the target needs fixed sizes, and the file has none on axis {axis}; "
                "quantize with --shape"
            )
    tensor.shape_signature = None


def _infer_outputs(proto: ModelProto) -> None:
    """Their free sizes follow from the inputs; the stored ones need not be right."""
    inferred = shape_inference.infer_shapes(proto, data_prop=True).graph.output
    for output, found in zip(proto.graph.output, inferred, strict=True):
        output.CopyFrom(found)


def _in_order(named: dict[str, Tensor], order: list[Tensor]) -> list[tuple[str, Tensor]]:
    return sorted(named.items(), key=lambda item: order.index(item[1]))


def _declare(proto: ModelProto, side: str, name: str, tensor: Tensor) -> None:
    """Adds an input or output. ONNX types have no scales, so those go into the metadata."""
    info = described(name, tensor, plain(len(tensor.shape)), tensor.dtype)
    getattr(proto.graph, side).append(info)
    if tensor.form.is_quantized:
        for key, value in (("scale", tensor.form.step), ("zero_point", tensor.form.zero)):
            proto.metadata_props.add(key=f"{side}.{name}.{key}", value=str(value))


def _convert(g: Graph, op: Operator) -> None:
    if (converter := CONVERTERS.get(op.custom_code or op.kind)) is None:
        raise Inexpressible("this operator is not supported")
    if _moves_raw_values(op):
        raise Inexpressible("its kernel ignores the scales that the file gives it")
    converter(g, op)


def _moves_raw_values(op: Operator) -> bool:
    """Whether the kernel's result is not the operator's function of the real values."""
    if op.kind not in OPERATORS and op.kind not in CONVERSIONS:
        return any(tensor.form.is_quantized for tensor in (*op.operands, *op.outputs))
    outputs = [tensor.form for tensor in data_outputs(op) if tensor.form.is_quantized]
    # CONCATENATION either rescales or refuses.
    if spec_of(op).scale is not Scale.SAME or op.kind == "CONCATENATION" or not outputs:
        return False
    forms = [*outputs, *(tensor.form for tensor in data_inputs(op).values())]
    return not np.allclose([form.span for form in forms], forms[0].span, 0, forms[0].step / 2)


def _check(proto: ModelProto) -> None:
    nbytes = sum(len(tensor.raw_data) for tensor in proto.graph.initializer)
    if nbytes >= checker.MAXIMUM_PROTOBUF:
        raise ModelError(
            f"the weights take {byte_size(nbytes)}, and an ONNX file holds "
            f"{byte_size(checker.MAXIMUM_PROTOBUF)}; quantize them to fewer bits first"
        )
    try:
        checker.check_model(proto, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise ModelError(
            "the model cannot be exported, because ONNX does not accept the types or shapes of "
            f"its tensors; check that it runs, with `ptq run`. The ONNX checker says: {reason}"
        ) from None


class _Problems:
    """Reasons why the model cannot be exported, each with the places that it applies to."""

    def __init__(self) -> None:
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, place: str) -> None:
        self._places[reason].append(place)

    @contextmanager
    def noting(self, place: str, kind: str = "") -> Iterator[None]:
        prefix = kind and f"{kind}: "
        try:
            yield
        except Inexpressible as error:
            self.add(f"{prefix}{error}", place)
        except _MALFORMED:
            self.add(f"{prefix}its operands or options are malformed", place)

    def raise_all(self) -> None:
        lines = [
            printable(f"{reason} ({', '.join(places[:5])}{', ...' if places[5:] else ''})")
            for reason, places in self._places.items()
        ]
        if lines:
            heading = "the model cannot be exported to ONNX; rebuild it without these"
            raise ModelError(listing(heading, lines))
