import pytest

from ptq.graph import DType, Form, Tensor
from tests.judges import IS_ARM
from tests.reference.trials import INT8, INT16, MICRO, Trial, assert_follows, needs_current_litert

BATCH, DEPTH, UNITS, STEPS = 2, 12, 19, 2
LITERT = pytest.param("litert-ref", marks=needs_current_litert)


def matrix(t, *shape, dtype=INT8, reach=1):
    return t.constant(shape, t.form(reach, dtype, zero=0), least=dtype.limits[0] + 1)


def bias(t, size, step, dtype=DType.INT32):
    form = Form.per_tensor(dtype, step)
    return Tensor.constant("bias", form.encode(t.rng.standard_normal(size)), form)


def state(form, *shape):
    return Tensor("state", shape, form, is_variable=True)


def lstm(t, number, has_variants):
    """The number's bits choose the variants."""
    coupled, peepholes, projects, norms = (has_variants and number >> i & 1 for i in range(4))
    time_major, out = (
        t.pick(False, True),
        t.form(1, zero=t.rng.integers(-20, 20) * (t.dtype is INT8)),
    )
    x = t.input([STEPS, BATCH, DEPTH] if time_major else [BATCH, STEPS, DEPTH], t.form(2))
    width = 7 if projects and not peepholes else UNITS
    inner, wide = (
        t.form(1, zero=0) if projects else out,
        DType.INT32 if t.dtype is INT8 else DType.INT64,
    )
    slots = {0: x, 18: state(out, BATCH, width)}
    slots[19] = state(Form.per_tensor(INT16, 2.0 ** (number % 7 - 15)), BATCH, UNITS)
    for gate in range(coupled, 4):
        slots[1 + gate] = matrix(t, UNITS, DEPTH, reach=0.5)
        slots[5 + gate] = matrix(t, UNITS, width, reach=t.pick(0.5, 4))
        slots[12 + gate] = bias(t, UNITS, x.form.step * slots[1 + gate].form.step, wide)
        if peepholes and gate != 2:
            slots[9 + min(gate, 2)] = matrix(t, UNITS, dtype=INT16)
        if norms:
            slots[20 + gate] = matrix(t, UNITS, dtype=INT16)
            slots[12 + gate] = bias(t, UNITS, slots[20 + gate].form.step / 1024)
    if projects:
        slots[16] = matrix(t, width, UNITS, reach=0.5)
        slots[17] = t.pick(None, bias(t, width, inner.step * slots[16].form.step))
    forms = [*(t.form(16, INT16) for _ in range(4)), inner]
    return t.model(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [slots.get(position) for position in range(24)],
        out,
        "UnidirectionalSequenceLSTM",
        intermediates=[Tensor("inner", (0,), form) for form in forms],
        fused_activation_function="TANH",
        time_major=time_major,
        cell_clip=t.pick(0, 0.9, 10),
        proj_clip=t.pick(0, 0.4),
    )


def svdf(t, memory_type):
    rank, memory = t.pick(1, 2, 3), t.form(16, memory_type, zero=0)
    over_time = t.constant((6 * rank, 4), t.form(1, memory_type, zero=0))
    inputs = [t.input([BATCH, DEPTH]), matrix(t, 6 * rank, DEPTH, reach=0.5), over_time]
    inputs += [bias(t, 6, memory.step * over_time.form.step), state(memory, BATCH, 24 * rank)]
    return t.model("SVDF", inputs, t.form(16), "SVDF", rank=rank, fused_activation_function="RELU")


def assert_streams(runtime, trial, model, calls):
    feeds = [{x.name: trial.values(x.shape, x.form) for x in trial.feed} for _ in range(calls)]
    assert_follows(runtime, model, feeds)


@pytest.mark.xfail(IS_ARM, reason="LiteRT's differs on Arm")
@pytest.mark.parametrize("runtime", [LITERT, MICRO])
def test_lstm_equals_the_runtime_over_several_calls(runtime):
    for number in range(16):
        is_litert = runtime == "litert-ref"
        trial = Trial(number, INT8 if is_litert or number % 2 else INT16)
        assert_streams(runtime, trial, lstm(trial, number, has_variants=is_litert), 2)


@pytest.mark.parametrize("runtime", [LITERT, MICRO])
def test_svdf_equals_the_runtime_over_several_calls(runtime):
    for seed in range(6):
        trial = Trial(seed, INT8)
        memory_type = INT8 if runtime == "tflite-micro" and seed % 2 else INT16
        assert_streams(runtime, trial, svdf(trial, memory_type), 6)
