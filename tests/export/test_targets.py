"""What `--target qnn` changes in an export. tests/targets gives the same to Qualcomm's compiler."""

import numpy as np
import onnx
import pytest

from ptq.errors import ModelError
from ptq.export.formats import export_model
from ptq.export.onnx.conversion import CONVERTERS
from ptq.formats import OPERATOR_NAMES, model_bytes
from ptq.ops import FLOAT_PRECISION
from ptq.targets import load_target
from tests.builder import Net
from tests.export.runtimes import kinds, on_onnxruntime
from tests.judges import outputs, snr
from tests.shortcuts import quantized
from tests.targets.layers import LAYERS


@pytest.mark.parametrize("key", ["dead_channel", "free_batch", "relu6"])
def test_int16_becomes_fixed_unsigned_node_units_with_the_same_values(key, tmp_path):
    net = Net(count=4)
    content = quantized(model_bytes(LAYERS[key](net)), "int16x8", net.data).to_bytes()
    path = tmp_path / "model.onnx"
    assert export_model(content, path, target="qnn").warnings == []
    graph = (proto := onnx.load(path)).graph
    ends = [*graph.input, *graph.output]
    assert all(dim.dim_value for each in ends for dim in each.type.tensor_type.shape.dim)
    types = {each.data_type for each in graph.initializer}
    assert onnx.TensorProto.UINT16 in types and onnx.TensorProto.INT16 not in types
    makers = {name: node.op_type for node in graph.node for name in node.output}
    for node, after in zip(graph.node, kinds(proto)[1:], strict=False):
        if node.op_type in ("Conv", "Gemm"):
            assert {makers.get(name) for name in node.input} == {"DequantizeLinear"}
            assert after == "QuantizeLinear"
    run = on_onnxruntime(proto)
    found = np.stack([run({"x": x})[0] for x in net.data["x"]])
    assert snr(outputs(content, net.data)["y"], found) > 60


def test_a_free_length_is_refused_and_what_misses_the_npu_is_named(tmp_path):
    net = Net()
    model = net.bytes(y=net.dense(x := net.input(1, 1, 64), 128))
    dynamic = quantized(model, "int8-dynamic").to_bytes()
    [warning] = export_model(dynamic, tmp_path / "dynamic.onnx", target="qnn").warnings
    assert "#0 FULLY_CONNECTED" in warning
    x.shape_signature = (1, -1, 64)
    with pytest.raises(ModelError, match=r"fixed sizes.*axis 1"):
        export_model(net.bytes(y=net.operators[0].outputs[0]), tmp_path / "free.onnx", target="qnn")
    assert not (tmp_path / "free.onnx").exists()


def test_the_kernels_of_litert_give_no_warning_about_onnx(tmp_path):
    net = Net(count=4)
    result = quantized(net.bytes(y=net.dense(net.input(1, 64))), "int16x8", net.data)
    assert result.export(tmp_path / "model.onnx").warnings == []


def test_the_target_has_the_operators_that_can_be_exported():
    target, known = load_target("qnn"), set(OPERATOR_NAMES.values())
    allowed = {kind for kind in known if not target.missing_kernel(kind, FLOAT_PRECISION)}
    assert allowed == CONVERTERS.keys() & known | {"CUSTOM"}
