"""Measures models with LiteRT alone, so that no fault of ptq's can hide another."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

DELEGATED = OpResolverType.AUTO
UNDELEGATED = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
IS_ARM = platform.machine() in ("aarch64", "arm64")
IS_OLD_LITERT = version("ai-edge-litert").startswith("2.3.")
"""It is the one that litert-torch pins. Without the delegate, it gets dynamic int4 wrong."""
_KERNELS = (DELEGATED,) if IS_OLD_LITERT else (DELEGATED, UNDELEGATED)
SHARED = Path(os.environ.get("PTQ_SHARED", Path(__file__).parents[2] / "shared"))
needs_zoo = pytest.mark.skipif(
    not (SHARED / "zoo").is_dir(), reason="needs the model zoo; set PTQ_SHARED to its parent folder"
)


def outputs(model, data, kernels=DELEGATED):
    """Real values of every output of every signature, stacked over the samples."""
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=kernels)
    found = {}
    for key in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        inputs, results = runner.get_input_details(), runner.get_output_details()
        if IS_ARM and not all(len(detail["shape"]) for detail in inputs.values()):
            pytest.skip("on Arm, LiteRT's signature runner crashes on a scalar input")
        for i in range(len(data[next(iter(inputs))])):
            feed = {name: _stored(data[name][i], detail) for name, detail in inputs.items()}
            for name, value in runner(**feed).items():
                scale, zero = results[name]["quantization"]
                real = value.astype(np.float64)
                found.setdefault(name, []).append((real - zero) * scale if scale else real)
    return {name: np.stack(values) for name, values in found.items()}


def _stored(real, detail):
    scale, zero = detail["quantization"]
    if not scale:
        return np.asarray(real)
    limits = np.iinfo(detail["dtype"])
    stored = np.clip(np.rint(real / scale) + zero, limits.min, limits.max)
    return np.asarray(stored, detail["dtype"])


def snr(want, got):
    noise = np.square(np.asarray(want, np.float64) - got).sum()
    return 10 * np.log10((np.square(want).sum() + 1e-30) / (noise + 1e-40))


def worst_snr(model, quantized, data, kernels=_KERNELS):
    """The SNR of the worst output, on the worse set of kernels."""
    want = outputs(model, data)
    return min(
        snr(want[name], got) for k in kernels for name, got in outputs(quantized, data, k).items()
    )
