"""Generated from the operator table: every operator, in every mode, on both sets of kernels."""

import pytest

from ptq import Quantizer
from ptq.graph import model_bytes, read_model
from ptq.ops import CONVERSIONS, OPERATORS, precision_of
from tests.builder import Net
from tests.judges import worst_snr
from tests.ops.cases import CASES

LEAST_SNR = {"float16": 60, "int8": 27, "int4": 13, "int2": 4}
WEIGHT_SETTINGS = [{"dtype": "float16"}] + [
    {"dtype": dtype, "granularity": granularity, "range": "mse"}
    for dtype in ("int8", "int4", "int2")
    for granularity in ("tensor", "channel", 32)
]
MODES = [("weight_only", None), ("dynamic", None), ("static", "int8"), ("static", "int16")]


def rules_for(kind):
    for mode, activations in MODES:
        rule = {"mode": mode} | ({"activations": {"dtype": activations}} if activations else {})
        if not OPERATORS[kind].takes_weights:
            yield from [rule] if activations else []
            continue
        for weights in WEIGHT_SETTINGS:
            if weights["dtype"] != "float16" or mode == "weight_only":
                yield rule | {"weights": weights}


def measured(key):
    """For each precision that the case can get: that precision, and the SNR."""
    kind, net = key.split(":")[0], Net(count=8)
    model = model_bytes(CASES[key](net))
    quantizer, seen = Quantizer(model), set()
    statistics = quantizer.calibrate("int8-static", net.data)
    for rule in rules_for(kind):
        result = quantizer.quantize({"rules": [rule]}, statistics=statistics)
        if (content := result.to_bytes()) not in seen:
            seen.add(content)
            [op, *_] = [op for op in read_model(content).operators if op.kind == kind]
            [reported, *_] = [op for op in result.report.operators if op.type == kind]
            yield rule, precision_of(op), reported, worst_snr(model, content, net.data)


def test_every_row_has_a_case():
    assert {key.split(":")[0] for key in CASES} == set(OPERATORS)
    assert not set(CONVERSIONS) & set(OPERATORS)


@pytest.mark.parametrize("key", CASES)
def test_operator_follows_float_in_every_precision(key):
    spec, modes = OPERATORS[key.split(":")[0]], set()
    poor = []
    for rule, precision, reported, snr in measured(key):
        modes.add((precision.mode, precision.activations))
        assert reported.got == str(precision), rule
        assert reported.got == reported.asked or reported.reasons, rule
        least = LEAST_SNR[precision.weights or "int8"]
        if precision.activations == "int16" and not precision.weights:
            least = 45
        if key.startswith(("ARG_", "TOPK")):  # Values that round alike swap places.
            least = min(least, 12)
        poor += [f"{precision}: {snr:.1f} dB"] if not snr >= least else []
    assert not poor
    if key not in STAYS_FLOAT:
        assert ("static", "int8") in modes or not spec.int8 or key in FLOAT_IN_INT8
        assert ("static", "int16") in modes or not spec.int16 or key in COPIES_INT8
        assert ("dynamic", None) in modes or not spec.hybrid or key == "BATCH_MATMUL"


STAYS_FLOAT = {"DIV", "EQUAL", "NOT_EQUAL"}
FLOAT_IN_INT8 = {"GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
COPIES_INT8 = {"EMBEDDING_LOOKUP", "GATHER:table", "GATHER_ND:table"}
