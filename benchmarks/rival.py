"""Quantizes with litert-quantizer: rival.py RECIPE MODEL OUTPUT DATA MODE; two may be empty."""

import sys
import tempfile
from pathlib import Path

from litert_quantizer import calibrator, quantizer, recipe


def static_int4():
    rules = recipe.static_wi8_ai8()
    layers = []
    for operation in ("CONV_2D", "FULLY_CONNECTED"):
        config = dict(rules[0]["op_config"])
        config["weight_tensor_config"] = config["weight_tensor_config"] | {"num_bits": 4}
        layers.append(rules[0] | {"operation": operation, "op_config": config})
    return rules + layers


NEAREST = {
    "int8-weight-only": recipe.weight_only_wi8_afp32,
    "int8-dynamic": recipe.dynamic_wi8_afp32,
    "int4-dynamic": recipe.dynamic_wi4b32_afp32,
    "int8-static": recipe.static_wi8_ai8,
    "int16x8": recipe.static_wi8_ai16,
    "int4-static": static_int4,
}

name, model, output, data, mode = sys.argv[1:]
nearest = NEAREST[name.removesuffix("-accurate")]
if model.endswith(".litertlm"):
    from litert_quantizer.litert_quantizer import quantize_litertlm

    with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
        status = quantize_litertlm(model, nearest.__name__, folder)
        next(Path(folder).iterdir()).replace(output)
    sys.exit(status)
tool = quantizer.Quantizer(model, nearest())
statistics = None
if tool.need_calibration:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    arrays = dict(np.load(data))
    count = len(next(iter(arrays.values())))
    samples = [{key: x[i : i + 1] for key, x in arrays.items()} for i in range(count)]
    key = next(iter(Interpreter(model_path=model).get_signature_list()))
    settings = {"mode": calibrator.CalibrationMode[mode]} if mode else {}
    statistics = tool.calibrate({key: samples}, **settings)
tool.quantize(statistics, serialize_to_path=output, enable_progress_report=False)
