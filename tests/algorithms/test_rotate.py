import numpy as np
import pytest

from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.graph import Options, Tensor
from ptq.runtime.backends import open_backend
from tests.builder import Net, small_cnn
from tests.decoders import Decoder, with_caches
from tests.judges import snr, worst_snr
from tests.shortcuts import quantized
from tests.transform.test_grids import on_grid

IN_FLOAT = {"prepare": ["rotate"], "rules": [{"mode": "float"}]}


def outputs(content, decoder):
    model = read_model(content)
    runs = with_caches(model, decoder.passages(2, seed=2), open_backend("litert", model))
    return np.concatenate([found[name].ravel() for _, found in runs for name in sorted(found)])


def rotated(content, recipe=IN_FLOAT):
    result = quantized(content, recipe)
    [note] = [note for note in result.report.notes if note.startswith("rotate")]
    return result.to_bytes(), note


@pytest.mark.parametrize(
    ("decoder", "said"),
    [
        (Decoder(), "rotated the residual stream, and the inputs of 4 layers"),
        (Decoder(norm="composite", width=72, depth=1), "rotated the residual stream"),
        (Decoder(norm="offset", embeds=False), "rotated the residual stream"),
        (Decoder(norm="layer", biases=True), "rotated the residual stream"),
        (Decoder(norm="layer", embeds=False, width=50), "rotated the residual stream"),
        (Decoder(masks_rows=True), "rotated the residual stream"),
        (Decoder(norm="layer", masks_rows=True), "not the stream"),
        (Decoder(norm="composite", post_norms=True), "rotated the inputs of 15 layers"),
        (Decoder(post_norms=True, embeds=False), "rotated the inputs of 15 layers"),
    ],
)
def test_logits_and_caches_stay_and_weights_are_still_shared(decoder, said):
    content = model_bytes(decoder.model())
    result, note = rotated(content)
    assert said in note
    np.testing.assert_allclose(outputs(result, decoder), outputs(content, decoder), atol=2e-3)
    assert len(result) < len(content) + 4 * (decoder.width**2 + 32**2) + 8000


def test_a_model_without_a_stream_is_left_alone():
    content, _ = small_cnn()
    result, note = rotated(content)
    assert "did nothing" in note
    assert result == quantized(content, {"rules": [{"mode": "float"}]}).to_bytes()


def test_an_encoder_whose_sums_are_normalized_gets_blocks():
    net, sizes = Net(), np.float32([30] + [1] * 63)
    x = net.input(samples=net.normal(16, 1, 8, 64) * sizes)
    options = Options("BatchMatMulOptions", adj_y=True)
    queries, keys = (net.dense(x, weights=net.const(net.normal(64, 64) / 30 / sizes)) for _ in "qk")
    weights = net.softmax(net.op("BATCH_MATMUL", [queries, keys], (1, 8, 8), options))
    values = net.dense(x, weights=net.const(net.normal(64, 64) / 8))
    mixed = net.op("BATCH_MATMUL", [weights, values], (1, 8, 64), Options("BatchMatMulOptions"))
    content = net.bytes(y=mixed)
    result, note = rotated(content)
    assert "the inputs of 3 layers" in note
    assert worst_snr(content, result, net.data) > 80


@pytest.mark.parametrize("post_norms", [False, True])
def test_int8_gets_more_exact(post_norms):
    decoder = Decoder(post_norms=post_norms)
    content = model_bytes(decoder.model())
    plain, accurate = (
        snr(outputs(content, decoder), outputs(quantized(content, recipe).to_bytes(), decoder))
        for recipe in ("int8-dynamic", "int8-dynamic-accurate")
    )
    assert accurate > plain + 2


def test_it_adds_nothing_for_a_target_without_dynamic_kernels():
    net = Net()
    x = net.input(4, 32)
    for _ in range(2):
        x = net.binary("ADD", x, net.dense(net.dense(net.binary("MUL", x, net.weights(32)))))
    content = net.bytes(y=net.dense(x))
    for target, is_same in [("litert", False), ("tflite-micro", True)]:
        recipes = "int8-dynamic", "int8-dynamic-accurate"
        plain, accurate = (quantized(content, each, target=target).to_bytes() for each in recipes)
        assert (plain == accurate) == is_same


def test_weights_on_a_grid_are_not_rotated():
    model = Decoder().model()
    matrices = [t for t in model.tensors if t.buffer and len(t.shape) == 2]
    rounded = {t.buffer: Tensor.constant("", on_grid(t.stored(), 32)[0]).buffer for t in matrices}
    for tensor in matrices:
        tensor.buffer = rounded[tensor.buffer]
    content = model_bytes(model)
    result, note = rotated(content, "int4-dynamic-accurate")
    assert "did nothing" in note and result == quantized(content, "int4-dynamic").to_bytes()


def test_a_stated_range_keeps_the_stream():
    model = Decoder().model()
    total = next(op for op in model.operators if op.kind == "ADD" and op.outputs[0].shape[-1] == 64)
    _, note = rotated(model_bytes(model), IN_FLOAT | {"ranges": {total.name: [-9, 9]}})
    assert "states a range" in note


def test_the_added_matrices_stay_float():
    recipe = {"extends": "int4-dynamic", "prepare": ["rotate"]}
    model = read_model(rotated(model_bytes(Decoder().model()), recipe)[0])
    matrices = [op.inputs[1] for op in model.operators if op.kind == "FULLY_CONNECTED"]
    assert {m.shape for m in matrices if m.is_float} == {(32, 32), (64, 64)}


def test_statistics_made_without_it_leave_it_out(tmp_path):
    decoder, recipe = Decoder(), "int4-dynamic-accurate"
    quantizer, plain = Quantizer(model_bytes(decoder.model())), {"extends": recipe, "prepare": []}
    for made_with, said in [(recipe, "rotate: rotated"), (plain, "rotate: left out")]:
        # These few passages leave out the caches, as only a bundle's samples do.
        quantizer.calibrate(made_with, decoder.samples(4), trust_data=True).save(tmp_path / "saved")
        result = quantizer.quantize(recipe, statistics=tmp_path / "saved", trust_data=True)
        notes = " ".join(result.report.notes)
        assert said in notes and "sequential: left out" in notes
