"""The reference on what ptq itself makes of each operator with weights."""

import pytest

from ptq import Quantizer
from ptq.formats import model_bytes, read_model
from ptq.ops import weights_of
from tests.builder import Net
from tests.ops.cases import CASES
from tests.reference.trials import assert_follows, needs_current_litert

WEIGHTED = [key for key, case in CASES.items() if any(map(weights_of, case(Net()).operators))]
RULES = {
    "float16": {"mode": "weight_only", "weights": {"dtype": "float16"}},
    "blocks": {"mode": "dynamic", "weights": {"dtype": "int4", "granularity": 32}},
    **{
        f"{mode}-{dtype}": {"mode": mode, "weights": {"dtype": dtype}}
        for mode in ("weight_only", "dynamic")
        for dtype in ("int8", "int4", "int2")
    },
}


def check(case, recipe, is_calibrated):
    net = Net(count=3)
    quantizer = Quantizer(model_bytes(CASES[case](net)))
    result = quantizer.quantize(recipe, net.data if is_calibrated else None, check=False)
    model = read_model(result.to_bytes())
    feeds = [{name: x[i] for name, x in net.data.items()} for i in range(net.count)]
    has_blocks = any(tensor.block_scales for tensor in model.subgraphs[0].tensors)
    assert_follows("undelegated" if has_blocks else "litert-ref", model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("case", WEIGHTED)
def test_narrow_weights(case, rule):
    check(case, {"rules": [RULES[rule]]}, is_calibrated=False)


@needs_current_litert
@pytest.mark.parametrize("recipe", ["int8-static", "int16x8"])
@pytest.mark.parametrize("case", ["TRANSPOSE_CONV", "BATCH_MATMUL:adjoint", "GATHER:table"])
def test_integer_operators_that_the_zoo_lacks(case, recipe):
    check(case, recipe, is_calibrated=True)
