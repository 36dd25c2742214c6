import subprocess
import sys

import numpy as np
import pytest
import tflite

import ptq
from ptq import Quantizer
from ptq.formats import read_model
from ptq.graph import Options
from tests.builder import Net, small_cnn
from tests.judges import outputs, snr, worst_snr
from tests.shortcuts import extended, kinds, operators, quantized

MODEL, DATA = small_cnn()


def test_exports_are_few():
    classes = ["ImageFolder", "Quantizer", "Recipe", "Result", "SoundFolder", "Statistics"]
    assert ptq.__all__ == ["CheckError", "Error", *classes, "inspect", "run", "validate"]
    assert all(getattr(ptq, name) for name in ptq.__all__)


def test_a_generator_that_runs_once_calibrates_and_checks(tmp_path, capfd):
    result = Quantizer(MODEL).quantize("int8-static", data=([x] for x in DATA["x"]))
    result.save(tmp_path / "out.tflite")
    assert capfd.readouterr() == ("", "")
    assert (tmp_path / "out.tflite").read_bytes() == result.to_bytes()
    assert result.report.bytes_after == len(result.to_bytes())
    measured = snr(outputs(MODEL, DATA)["y"], outputs(result.to_bytes(), DATA)["y"])
    assert result.report.checked_on == "held-out"
    assert result.report.error[0].snr_db == pytest.approx(measured, abs=2)
    assert f"{measured:.1f} dB" in str(result.validate(DATA))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int8-static", "int4-static"])
def test_same_bytes_from_any_form_and_order_of_samples(tmp_path, recipe):
    x = DATA["x"]
    np.savez(tmp_path / "x.npz", x=x[::-1])
    forms = [DATA, DATA, x[:, 0], lambda: ({"x": s} for s in np.roll(x, 5, 0)), tmp_path / "x.npz"]
    assert len({quantized(MODEL, recipe, data).to_bytes() for data in forms}) == 1


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "model.tflite").write_bytes(MODEL)
    (tmp_path / "script.py").write_text(
        "import numpy as np, ptq\n"
        "data = np.random.default_rng(0).normal(size=(16, 8, 8, 3))\n"
        "print(ptq.Quantizer('model.tflite').quantize('int8-static', data).report.checked_samples)"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"16\n", b"")


@pytest.mark.parametrize("recipe", ["int8-static", "int16x8", "int8-dynamic"])
@pytest.mark.parametrize("io", ["int8", "uint8", "int16"])
def test_inputs_and_outputs_take_the_type_under_their_names(recipe, io):
    content = quantized(MODEL, recipe, DATA, io=io).to_bytes()
    [old], [new] = read_model(MODEL).entries, read_model(content).entries
    for before, after in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
        assert {key: (t.name, t.dtype) for key, t in after.items()} == {
            key: (t.name, io) for key, t in before.items()
        }
    assert worst_snr(MODEL, content, DATA) > {"int8-static": 34, "int16x8": 42}.get(recipe, 40)


def test_integer_neighbours_need_no_conversions():
    result = quantized(MODEL, "int8-static", DATA, io="int8")
    assert kinds(result) == [op.kind for op in read_model(MODEL).operators]
    assert not any(t.is_float for t in read_model(result.to_bytes()).subgraphs[0].tensors)


def test_add_has_three_scales_from_the_true_extremes():
    net = Net()
    a, b = net.input(1, 16), net.input(name="z", samples=10 + 5 * net.normal(32, 1, 16))
    model = net.bytes(y=net.binary("ADD", a, b))
    [add] = operators(quantized(model, "int8-static", net.data, io="int8"))
    x, z = net.data.values()
    for tensor, values in zip(add.inputs + add.outputs, (x, z, x + z), strict=True):
        assert tensor.form.step == pytest.approx((values.max() - min(values.min(), 0)) / 255)


def test_modes_and_types_mix_with_one_conversion_at_each_border():
    recipe = extended(
        "int8-static",
        {"select": {"ops": "DEPTHWISE_CONV_2D"}, "activations": {"dtype": "int16"}},
        {"select": {"ops": ["FULLY_CONNECTED", "SOFTMAX"]}, "mode": "float"},
        {"select": {"index": 4}, "mode": "dynamic"},
    )
    result = quantized(MODEL, recipe, DATA)
    conversions = [op for op in operators(result) if op.kind.endswith("QUANTIZE")]
    assert [f"{op.inputs[0].dtype}>{op.outputs[0].dtype}" for op in conversions] == [
        *("float32>int8", "int8>int16", "int16>int8"),
        *("int8>float32", "float32>int8", "int8>float32"),
    ]
    assert worst_snr(MODEL, result.to_bytes(), DATA) > 38


@pytest.mark.parametrize(
    ("recipe", "types", "version", "runtime"),
    [
        ("int8-static", ["INT8", "INT8", "INT32"], 3, b"2.10.0"),
        ("int16x8", ["INT16", "INT8", "INT64"], 4, b"2.10.0"),
        ("int8-dynamic", ["FLOAT32", "INT8", "FLOAT32"], 5, b"2.17.0"),
        ("int4-static", ["INT8", "INT4", "INT32"], 7, b"2.12.0"),
        ("fp16", ["FLOAT32"] * 3, 1, b"1.15.0"),
    ],
)
def test_an_independent_reader_finds_types_and_versions(recipe, types, version, runtime):
    model = tflite.Model.GetRootAs(quantized(MODEL, recipe, DATA).to_bytes())
    graph = model.Subgraphs(0)
    ops = [graph.Operators(i) for i in range(graph.OperatorsLength())]
    codes = [model.OperatorCodes(op.OpcodeIndex()) for op in ops]
    at = max(i for i, c in enumerate(codes) if c.BuiltinCode() == tflite.BuiltinOperator.CONV_2D)
    found = [graph.Tensors(index).Type() for index in ops[at].InputsAsNumpy()]
    assert found == [getattr(tflite.TensorType, name) for name in types]
    assert codes[at].Version() == version
    assert model.Metadata(0).Name() == b"min_runtime_version"
    assert model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().tobytes() == runtime.ljust(
        16, b"\0"
    )


def test_save_never_replaces_an_input(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(MODEL)
    np.savez(data := tmp_path / "data.npz", **DATA)
    (link := tmp_path / "link.tflite").symlink_to(path)
    result = quantized(path, "fp16", data)
    for output in (path, data, link):
        with pytest.raises(ptq.Error, match="is an input"):
            result.save(output)
    assert path.read_bytes() == MODEL


def test_static_recipe_without_data_says_how_to_give_it():
    with pytest.raises(ptq.Error, match="--data"):
        Quantizer(MODEL).quantize("int8-static")


@pytest.mark.parametrize("recipe", ["int8-static", "int8-dynamic"])
def test_quantized_model_is_refused(recipe):
    with pytest.raises(ptq.Error, match="already quantized"):
        Quantizer(quantized(MODEL, recipe, DATA).to_bytes()).plan(recipe)


@pytest.mark.parametrize("recipe", ["fp16", "int8-dynamic", "int8-static", "int4-static"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_weights_are_named(recipe, value):
    net = Net()
    values = net.normal(32, 16)
    values[3, 5] = value
    model = net.bytes(y=net.dense(net.input(1, 16), weights=net.const(values)))
    with pytest.raises(ptq.Error, match=r"weights 'const0' .* NaN or infinity"):
        quantized(model, recipe, net.data)


@pytest.mark.parametrize("recipe", ["int8-static", "fp16"])
def test_float_model_that_gives_nan_is_refused_with_the_sample(recipe):
    net = Net()
    samples = 1 + np.abs(net.normal(8, 1, 4))
    samples[5] = -1
    model = net.bytes(y=net.dense(net.op("SQRT", [net.input(samples=samples)])))
    with pytest.raises(ptq.Error, match=r"NaN.* sample 5|sample 5.* NaN"):
        Quantizer(model).quantize(recipe, samples)


@pytest.mark.slow
def test_poor_result_is_given_only_on_request_and_with_a_warning():
    recipe = {"rules": [{"mode": "weight_only", "weights": {"dtype": "int2"}}]}
    assert Quantizer(MODEL).quantize(recipe, DATA).report.repairs
    report = Quantizer(MODEL).quantize(recipe | {"min_snr": None}, DATA).report
    assert not report.repairs and any("dB" in warning for warning in report.warnings)


def test_a_layer_without_options_gets_those_that_its_kernel_needs():
    net = Net()
    model = net.bytes(y=net.op("FULLY_CONNECTED", [net.input(1, 16), net.weights(8, 16)], (1, 8)))
    [layer] = operators(quantized(model, "int8-dynamic"))
    assert layer.options == Options("FullyConnectedOptions", asymmetric_quantize_inputs=True)
