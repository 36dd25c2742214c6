"""Bundles in int8, as the exporter writes them by default."""

import pytest

from ptq import Quantizer
from ptq.formats.litertlm import read_bundle
from ptq.graph import DType
from tests.shortcuts import quantized


def saved(result, path):
    path.write_bytes(result.to_bytes())
    return path


def integers(path):
    """The integer weights of all models of a bundle."""
    bundle = read_bundle(path)
    tensors = [t for section in bundle.models for t in bundle.model(section).tensors]
    return [t for t in tensors if t.is_constant and t.form.is_quantized]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"), [("plain", "int4-dynamic-accurate"), ("embedder", "int4-dynamic")]
)
def test_every_model_goes_to_fewer_bits(bundles, tmp_path, name, recipe):
    int8 = saved(quantized(bundles[name], "int8-dynamic"), tmp_path / "int8.litertlm")
    result = Quantizer(int8).quantize(recipe)
    int4 = saved(result, tmp_path / "int4.litertlm")
    assert {tensor.dtype for tensor in integers(int4)} == {DType.INT4}
    assert "against the file given" in str(result.report) and result.report.kl < 0.2
    assert int4.stat().st_size <= len(quantized(bundles[name], recipe).to_bytes()) + 1000


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_only_the_cache_gets_narrower(bundles, tmp_path, dtype):
    int8 = saved(quantized(bundles["embedder"], "int8-dynamic"), tmp_path / "int8.litertlm")
    result = Quantizer(int8).quantize({"kv_cache": dtype})
    narrow = saved(result, tmp_path / "narrow.litertlm")
    assert [t.stored().tobytes() for t in integers(narrow)] == [
        t.stored().tobytes() for t in integers(int8)
    ]
    bundle = read_bundle(narrow)
    assert dtype in {t.dtype for t in bundle.model(bundle.main).entries[0].inputs.values()}
    assert "embedder: left unchanged" in str(result.report) and result.report.kl < 0.01
