"""Exports that differ from a plain decoder: linear attention, ring buffers and split caches."""

import numpy as np
import pytest

from ptq.runtime.backends import open_backend
from tests.builder import Net


@pytest.mark.parametrize("length", [1, 75])
@pytest.mark.parametrize("backend", ["litert", None])
def test_the_stand_in_follows_the_gated_delta_rule(length, backend):
    net = Net(count=1)
    shapes = [(2, length, 8), (2, length, 8), (4, length, 6), (4, length), (4, length), (4, 8, 6)]
    tensors = [net.input(1, *shape, name=str(n)) for n, shape in enumerate(shapes)]
    outputs = net.op_n("CUSTOM", tensors, [tensors[2].shape, tensors[5].shape])
    net.operators[-1].custom_code = "gated_delta_update"
    q, k, v, beta, g, state = (values[0] for values in net.data.values())
    k += 3  # Keys that are much alike, and little decay, are the hard case.
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    beta[:], g[:] = np.exp(-abs(beta) / 9), -abs(g) / 99
    runner = open_backend(backend, net.model(output=outputs[0], state=outputs[1]), 1)
    found = runner.run(0, {name: values[0] for name, values in net.data.items()})

    for t in range(length):
        query, key = (each[:, :, t, :, None].repeat(2, axis=1) for each in (q, k))
        state = state * np.exp(g[:, :, t, None, None])
        missing = beta[:, :, t, None] * (v[:, :, t] - (state * key).sum(2))
        state = state + key * missing[:, :, None]
        np.testing.assert_allclose(found["output"][:, :, t], (state * query).sum(2), atol=1e-4)
    np.testing.assert_allclose(found["state"], state, atol=1e-4)
