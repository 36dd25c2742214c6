import pytest

from ptq.graph import FLOAT, DType, Tensor
from tests.reference.trials import Trial, assert_follows

BATCH, DEPTH, UNITS, STEPS = 2, 12, 8, 3


def matrix(t, *shape):
    return (
        t.constant(shape, t.form(0.5, zero=0), least=-127)
        if t.dtype.is_integer
        else small(t, *shape)
    )


def small(t, *shape):
    return Tensor.constant("weights", t.values(shape, FLOAT) / 8)


def state(*shape):
    return Tensor("state", shape, is_variable=True)


def sequence(t, fields):
    return t.input([STEPS, BATCH, DEPTH] if fields["time_major"] else [BATCH, STEPS, DEPTH], FLOAT)


def options(t, *flags):
    fields = {flag: t.pick(False, True) for flag in (*flags, "asymmetric_quantize_inputs")}
    return fields | {"fused_activation_function": t.pick("TANH", "RELU6")}


def gates(is_coupled, count, make):
    return [None if is_coupled else make(), *(make() for _ in range(count - 1))]


def lstm_weights(t, is_coupled, width):
    peepholes = gates(is_coupled, 3, lambda: matrix(t, UNITS))
    return [
        *gates(is_coupled, 4, lambda: matrix(t, UNITS, DEPTH)),
        *gates(is_coupled, 4, lambda: matrix(t, UNITS, width)),
        *t.pick(peepholes, 3 * [None]),
        *gates(is_coupled, 4, lambda: small(t, UNITS)),
        *([None, None] if width == UNITS else [matrix(t, width, UNITS), small(t, width)]),
    ]


def lstm(t):
    fields, is_coupled, width = options(t, "time_major"), t.pick(False, True), t.pick(UNITS, 4)
    norms = t.pick(gates(is_coupled, 4, lambda: small(t, UNITS)), 4 * [None])
    states = [state(BATCH, width), state(BATCH, UNITS)]
    inputs = [sequence(t, fields), *lstm_weights(t, is_coupled, width), *states, *norms]
    fields |= {"cell_clip": t.pick(0, 0.5), "proj_clip": t.pick(0, 0.1)}
    kind, table = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    return t.model(kind, inputs, FLOAT, table, **fields)


def second_input(t, fields, count):
    """None, one for the backward cell, or one with `count` matrices of its own."""
    use = t.pick("none", "both", "backward" if fields["time_major"] else "none")
    weights = [matrix(t, UNITS, DEPTH) if use == "both" else None for _ in range(count)]
    return [None if use == "none" else sequence(t, fields), *weights]


def both_ways_options(t):
    """In batch-major order LiteRT misplaces merged state and ignores the backward cell's input."""
    fields = options(t, "time_major", "merge_outputs")
    return fields | {"merge_outputs": fields["merge_outputs"] and fields["time_major"]}


def both_ways(t, kind, table, inputs, fields):
    return t.model(kind, inputs, [FLOAT] * (2 - fields["merge_outputs"]), table, **fields)


def bidirectional_lstm(t):
    fields = both_ways_options(t)
    inputs = [sequence(t, fields), *lstm_weights(t, False, UNITS), *lstm_weights(t, False, UNITS)]
    inputs += [*(state(BATCH, UNITS) for _ in range(4)), *second_input(t, fields, 8)]
    return both_ways(t, "BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTM", inputs, fields)


def rnn_weights(t):
    return [matrix(t, UNITS, DEPTH), matrix(t, UNITS, UNITS), small(t, UNITS), state(BATCH, UNITS)]


def rnn(t):
    fields = options(t, "time_major")
    inputs = [sequence(t, fields), *rnn_weights(t)]
    return t.model("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, FLOAT, "SequenceRNN", **fields)


def bidirectional_rnn(t):
    fields = both_ways_options(t)
    # In time-major order LiteRT's hybrid kernel is wrong, and can crash.
    fields["time_major"] &= not t.dtype.is_integer
    inputs = [sequence(t, fields), *rnn_weights(t), *rnn_weights(t), *second_input(t, fields, 2)]
    return both_ways(t, "BIDIRECTIONAL_SEQUENCE_RNN", "BidirectionalSequenceRNN", inputs, fields)


def svdf(t):
    rank = t.pick(1, 2)
    inputs = [t.input([BATCH, DEPTH], FLOAT), matrix(t, UNITS, DEPTH), matrix(t, UNITS, 4)]
    inputs += [t.pick(None, small(t, UNITS // rank)), state(BATCH, 4 * UNITS)]
    return t.model("SVDF", inputs, FLOAT, "SVDF", rank=rank, **options(t))


@pytest.mark.parametrize("weights", [DType.FLOAT32, DType.INT8])
@pytest.mark.parametrize("draw", [lstm, bidirectional_lstm, rnn, bidirectional_rnn, svdf])
def test_state_carries_over_as_in_litert(draw, weights):
    for seed in range(12):
        trial = Trial(seed, weights)
        model = draw(trial)
        feeds = [{x.name: trial.values(x.shape, FLOAT) for x in trial.feed} for _ in range(3)]
        # A state that saturates puts the hybrid kernels' own rounding of it on a tie.
        assert_follows("litert-ref", model, feeds, decibels=50 if weights.is_integer else 100)
