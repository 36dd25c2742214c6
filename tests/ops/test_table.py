"""Generated from the operator table: every operator, in every mode, on both sets of kernels."""

import pytest

from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.graph.calls import CALLS
from ptq.ops import CONVERSIONS, OPERATORS, precision_of
from tests.builder import Net
from tests.judges import worst_snr
from tests.ops.cases import CASES

# By the type of the weights: with one scale, and with one for each channel or block.
LEAST_SNR = {"float16": (70, 70), "int8": (35, 40), "int4": (15, 17.5), "int2": (5, 6)}
LEAST_SNR_IN_LOOPS = {"float16": (67, 67), "int8": (33.5, 38), "int4": (13, 14), "int2": (4, 4)}
# By the type of the activations; None is float. The cases that follow lose more.
LEAST_SNR_OF_ACTIVATIONS = {None: 120, "int8": 37, "int16": 84}
LOSSY = {
    "int8": {"ARG_MAX": 12, "ARG_MIN": 12, "TOPK_V2": 23, "AVERAGE_POOL_2D": 30.5}
    | dict.fromkeys(["MUL", "MUL:constant", "SOFTMAX", "PADV2", "EXP", "BATCH_MATMUL"], 34),
    "int16": {"EXP": 55, "PRELU": 59, "GELU": 69, "RSQRT": 72, "SOFTMAX": 75, "AVERAGE_POOL_2D": 77}
    | dict.fromkeys(["MUL", "MUL:constant", "LOG", "TANH", "LEAKY_RELU", "BATCH_MATMUL"], 80),
}
WEIGHT_SETTINGS = [{"dtype": "float16"}] + [
    {"dtype": dtype, "granularity": granularity, "range": "mse"}
    for dtype in ("int8", "int4", "int2")
    for granularity in ("tensor", "channel", 32)
]
MODES = [("weight_only", None), ("dynamic", None), ("static", "int8"), ("static", "int16")]


def rules_for(kind):
    # In static mode, the weights of a call move into its subgraph: see tests/state.
    for mode, activations in MODES[: 2 if kind in CALLS else None]:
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
        # A rule that names the operator gets its kernel even where that is slow.
        rules = [rule, {"select": {"ops": kind}, "mode": rule["mode"]}][: 1 + (kind in SLOW)]
        result = quantizer.quantize({"rules": rules}, statistics=statistics)
        if (content := result.to_bytes()) not in seen:
            seen.add(content)
            [op, *_] = [op for op in read_model(content).operators if op.kind == kind]
            [reported, *_] = [op for op in result.report.operators if op.type == kind]
            yield rule, precision_of(op), reported, worst_snr(model, content, net.data)


def least_snr(key, precision):
    activations = precision.activations
    if not precision.weights:
        return LOSSY.get(activations, {}).get(key, LEAST_SNR_OF_ACTIVATIONS[activations])
    is_loop = key.endswith(("WHILE", "LSTM", "RNN", "SVDF"))
    floors = (LEAST_SNR_IN_LOOPS if is_loop else LEAST_SNR)[precision.weights]
    least = floors["per tensor" not in str(precision)]
    return min(least, 34) if activations == "int8" else least


def test_every_row_has_a_case():
    assert {key.split(":")[0] for key in CASES} == set(OPERATORS)
    assert not set(CONVERSIONS) & set(OPERATORS)


@pytest.mark.slow
@pytest.mark.parametrize("key", CASES)
def test_operator_follows_float_in_every_precision(key):
    spec, modes = OPERATORS[key.split(":")[0]], set()
    poor = []
    for rule, precision, reported, snr in measured(key):
        modes.add((precision.mode, precision.activations))
        assert reported.got == str(precision), rule
        assert reported.got == reported.asked or reported.reasons, rule
        poor += [f"{precision}: {snr:.1f} dB"] if not snr >= least_snr(key, precision) else []
    assert not poor
    if key not in STAYS_FLOAT:
        assert ("static", "int8") in modes or not spec.int8 or key in FLOAT_IN_INT8
        assert ("static", "int16") in modes or not spec.int16 or key in NOT_IN_INT16
        assert ("dynamic", None) in modes or not spec.hybrid or key == "BATCH_MATMUL"


SLOW = {"DEPTHWISE_CONV_2D"}
STAYS_FLOAT = {"DIV", "EQUAL", "NOT_EQUAL"}
FLOAT_IN_INT8 = {"REDUCE_PROD", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
# Lookups copy int8 rows, and LiteRT lacks the LSTM.
NOT_IN_INT16 = {
    "EMBEDDING_LOOKUP",
    "GATHER:table",
    "GATHER_ND:table",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
