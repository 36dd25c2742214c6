"""Quantizes with litert-quantizer: rival.py RECIPE MODEL OUTPUT DATA MODE [SETTINGS].

DATA and MODE may be empty. Without SETTINGS, the nearest recipe runs with its defaults. With that
JSON file, which rival_search.py writes, inputs and outputs stay float and the settings apply.
"""

import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

from litert_quantizer import calibrator, quantizer, recipe, recipe_manager
from litert_quantizer.utils import qsv_utils

ALGORITHMS = {
    "min/max": recipe.AlgorithmName.MIN_MAX_UNIFORM_QUANT,
    "OCTAV": recipe.AlgorithmName.OCTAV,
    "MSE": recipe.AlgorithmName.MSE,
    "GPTQ": recipe.AlgorithmName.GPTQ,
    "OSCAR": recipe.AlgorithmName.OSCAR,
    "Hadamard": recipe.AlgorithmName.DECOMPOSED_HADAMARD_ROTATION,
}
# On a large model, GPTQ takes seconds for each sample.
LARGE_BYTES, LARGE_GPTQ_SAMPLES = 200e6, 16


def changed(rule, algorithm=None, weights=None, **keys):
    config = dict(rule["op_config"])
    config["weight_tensor_config"] = config["weight_tensor_config"] | (weights or {})
    key = ALGORITHMS[algorithm] if algorithm else rule["algorithm_key"]
    return rule | {"op_config": config, "algorithm_key": key} | keys


def static_int4():
    [rule] = recipe.static_wi8_ai8()
    layers = ("CONV_2D", "FULLY_CONNECTED")
    return [rule, *(changed(rule, weights={"num_bits": 4}, operation=kind) for kind in layers)]


NEAREST = {
    "int8-weight-only": recipe.weight_only_wi8_afp32,
    "int8-dynamic": recipe.dynamic_wi8_afp32,
    "int4-dynamic": recipe.dynamic_wi4b32_afp32,
    "int8-static": recipe.static_wi8_ai8,
    "int16x8": recipe.static_wi8_ai16,
    "int4-static": static_int4,
}


def samples_of(model, data, most=None):
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    arrays = dict(np.load(data))
    count = len(next(iter(arrays.values())))
    samples = [{key: x[i : i + 1] for key, x in arrays.items()} for i in range(count)[:most]]
    return {next(iter(Interpreter(model_path=model).get_signature_list())): samples}


def with_defaults(rules, model, data, mode):
    tool = quantizer.Quantizer(model, rules)
    if not tool.need_calibration:
        return tool, None
    how = {"mode": calibrator.CalibrationMode[mode]} if mode else {}
    return tool, tool.calibrate(samples_of(model, data), **how)


def any_of(names):
    return f"(?:{'|'.join(map(re.escape, names))});$"


def rules_for(plain, settings):
    """Later rules win, and one that an operator's algorithm cannot follow is passed over."""
    is_static = "activation_tensor_config" in plain[0]["op_config"]
    groups = [(rule, "") for rule in plain]
    if names := settings["int8"]:
        groups.append((plain[0], any_of(names)))
    if is_static:  # It has no static embedding, and would leave the table in float.
        groups += [(r, "") for r in recipe.dynamic_wi8c_afp32(operation_name="EMBEDDING_LOOKUP")]
    rules = []
    for rule, scope in groups:
        rule = changed(rule, weights={"symmetric": not settings["asymmetric"]}, regex=f"^{scope}")
        rules += [rule, changed(rule, settings["weights"])]
        if settings["dense"] and rule["operation"] in ("*", "FULLY_CONNECTED"):
            regex = f"^{narrow_layers(settings)}{scope}"
            rules.append(changed(rule, settings["dense"], operation="FULLY_CONNECTED", regex=regex))
    off = changed(plain[0], algorithm_key=recipe.AlgorithmName.NO_QUANTIZE)
    rules += [off | {"operation": end} for end in ("INPUT", "OUTPUT")]
    if names := settings["float"]:
        rules.append(off | {"regex": f"^{any_of(names)}"})
    # A rule replaces an earlier one that has the same text, so each gets a comment of its own.
    return [rule | {"regex": f"{rule['regex']}(?#{i})"} for i, rule in enumerate(rules)]


def narrow_layers(settings):
    return f"(?!{any_of(settings['wide'])})" if settings["wide"] else ""


def with_settings(plain, model, data, path):
    settings = json.loads(path.read_text())

    def calibrated(key, rules, most=None, **how):
        """Kept beside the settings, for the next ones that are tried on this model."""
        if not (kept := path.with_name(f"{key}.pickle")).exists():
            manager, tool = recipe_manager.RecipeManager(), calibrator.Calibrator(model, 1, **how)
            manager.load_quantization_recipe(rules)
            tool.calibrate(samples_of(model, data, most), manager)
            kept.write_bytes(pickle.dumps(tool.get_model_qsvs()))
        return pickle.loads(kept.read_bytes())

    statistics = {}
    # In a pass of their own: an operator that is calibrated before the layer would drop them.
    if (dense := settings["dense"]) in ("GPTQ", "OSCAR"):
        [rule] = recipe.dynamic_wi8c_afp32(operation_name="FULLY_CONNECTED")
        rule = changed(rule, dense, regex=f"^{narrow_layers(settings)}")
        is_slow = dense == "GPTQ" and Path(model).stat().st_size > LARGE_BYTES
        statistics = calibrated(dense, [rule], LARGE_GPTQ_SAMPLES if is_slow else None)
    if "activation_tensor_config" in plain[0]["op_config"]:
        how = {"qsv_update_func": qsv_utils.min_max_update} if settings["extremes"] else {}
        ranges = calibrated("extremes" if how else "averages", recipe.static_wi8_ai8(), **how)
        statistics |= {name: statistics.get(name, {}) | found for name, found in ranges.items()}
    return quantizer.Quantizer(model, rules_for(plain, settings)), statistics or None


def bundle(recipe_name, model, output):
    from litert_quantizer.litert_quantizer import quantize_litertlm

    with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
        status = quantize_litertlm(model, recipe_name, folder)
        next(Path(folder).iterdir()).replace(output)
    return status


def main(name, model, output, data, mode, settings=None):
    nearest = NEAREST[name.removesuffix("-accurate")]
    if model.endswith(".litertlm"):
        sys.exit(bundle(nearest.__name__, model, output))
    plain = nearest()
    if settings:
        tool, statistics = with_settings(plain, model, data, Path(settings))
    else:
        tool, statistics = with_defaults(plain, model, data, mode)
    tool.quantize(statistics, serialize_to_path=output, enable_progress_report=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
