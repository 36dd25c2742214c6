"""Builds tiny language models with the signatures prefill and decode, and passages for them."""

from dataclasses import dataclass

import numpy as np

from ptq.data import Sample, Samples
from ptq.graph import Model, Options, Subgraph, Tensor
from tests.builder import Net

CHUNK, CONTEXT, VOCABULARY = 8, 24, 96


@dataclass
class Decoder:
    width: int = 64
    depth: int = 2
    norm: str = "rms"
    """Or `layer`, `composite`, or `offset`: a composite that adds 1 to its gain."""
    biases: bool = False
    post_norms: bool = False
    masks_rows: bool = False
    """Whether a factor for each token follows the first norm of a block, as in LFM2."""
    embeds: bool = True
    """Otherwise embeddings arrive as an input."""
    suffix: str = ""
    """Of the names of the caches as outputs."""

    def model(self):
        self._constants, self._bodies, self._rng = {}, [], np.random.default_rng(0)
        signatures = [self._signature("prefill", CHUNK), self._signature("decode", 1)]
        return Model([entry.subgraph for entry in signatures] + self._bodies, signatures)

    def passages(self, count=16, seed=1):
        rng = np.random.default_rng(seed)
        table = np.random.default_rng(0).standard_normal((VOCABULARY, self.width), np.float32)
        for number in range(count):
            tokens, calls = rng.integers(0, VOCABULARY, CONTEXT, np.int32), []
            for start in (0, CHUNK, *range(2 * CHUNK, CONTEXT)):
                places = np.arange(start, start + (CHUNK if start < 2 * CHUNK else 1))
                mask = np.where(np.arange(CONTEXT) > places[:, None], -1e4, 0).astype(np.float32)
                inputs = {"start": np.array([0, start, 0], np.int32), "mask": mask[None]}
                inputs["x"] = tokens[places] if self.embeds else table[None, tokens[places]]
                calls.append(Sample(number, int(len(places) == 1), inputs))
            yield calls

    def samples(self, count=16, seed=1):
        return Samples.spool(call for calls in self.passages(count, seed) for call in calls)

    def _constant(self, name, *shape, mean=0.0, spread=1.0):
        """Signatures share its buffer. A few columns are loud, as in trained models."""
        if name not in self._constants:
            values = self._rng.standard_normal(shape) * np.exp(self._rng.normal(0, 0.7, shape[-1]))
            values = (mean + spread * values).astype(np.float32)
            self._constants[name] = Tensor.constant(name, values)
        known = self._constants[name]
        return known.like(name, known.form, known.buffer)

    def _dense(self, net, x, units, name):
        weights = self._constant(name, units, x.shape[-1], spread=0.4 / np.sqrt(x.shape[-1]))
        bias = self.biases and self._constant(f"{name}_bias", units, spread=0.1)
        return net.dense(x, weights=weights, bias=bias)

    def _normed(self, net, x, name):
        gain = self._constant(name, self.width, mean=float(self.norm != "offset"), spread=0.2)
        if self.norm == "rms":
            return _rms_norm(net, x, gain)
        if self.norm == "layer":
            y = _rms_norm(net, net.binary("SUB", x, _mean(net, x)), gain)
            return net.binary("ADD", y, self._constant(f"{name}_shift", self.width, spread=0.1))
        body = Net()
        inner, factors = body.input(*x.shape), body.input(self.width, name="gain")
        if self.norm == "offset":
            factors = body.binary("ADD", factors, body.const(1))
        result = _rms_norm(body, inner, factors)
        self._bodies.append(Subgraph(name, list(body.inputs.values()), [result], body.operators))
        options = Options(
            "StableHLOCompositeOptions",
            name=b"test.norm",
            composite_attributes=(0, 1, 0, 0, 36, 1),  # An empty FlexBuffer map.
            decomposition_subgraph_index=1 + len(self._bodies),
        )
        return net.op("STABLEHLO_COMPOSITE", [x, gain], options=options)

    def _signature(self, key, length):
        net, width, outputs = Net(count=1), self.width, {}
        start = net.input(name="start", samples=np.zeros((1, 3), np.int32))
        mask = net.input(1, length, CONTEXT, name="mask")
        if self.embeds:
            tokens = net.input(samples=np.zeros((1, length), np.int32))
            table = self._constant("table", VOCABULARY, width, spread=0.5)
            x = net.op("EMBEDDING_LOOKUP", [tokens, table], (length, width))
            x = net.reshape(x, 1, length, width)
        else:
            x = net.input(1, length, width)

        def added(x, y, name):
            y = self._dense(net, y, width, name)
            return net.binary(
                "ADD", x, self._normed(net, y, f"{name}_post") if self.post_norms else y
            )

        for n in range(self.depth):
            y, caches = self._normed(net, x, f"first{n}"), []
            if self.masks_rows:
                y = net.binary("MUL", y, net.op("LOGISTIC", [_mean(net, x)]))
            is_last = length > 1 and n == self.depth - 1
            query = None if is_last else self._dense(net, y, 32, f"q{n}")
            for name in (f"k{n}", f"v{n}"):
                operands = [net.input(1, CONTEXT, 32, name=name), self._dense(net, y, 32, name)]
                caches.append(net.op("DYNAMIC_UPDATE_SLICE", [*operands, start]))
                outputs[name + self.suffix] = caches[-1]
            if is_last:
                return net.signature(key, **outputs)
            options = Options("BatchMatMulOptions", adj_y=True)
            scores = net.op("BATCH_MATMUL", [query, caches[0]], mask.shape, options)
            shares = net.softmax(net.binary("ADD", scores, mask))
            options = Options("BatchMatMulOptions")
            x = added(x, net.op("BATCH_MATMUL", [shares, caches[1]], query.shape, options), f"o{n}")
            y = self._normed(net, x, f"second{n}")
            gate = net.op("LOGISTIC", [self._dense(net, y, 96, f"gate{n}")])
            x = added(x, net.binary("MUL", gate, self._dense(net, y, 96, f"up{n}")), f"down{n}")
        head = table if self.embeds else self._constant("head", VOCABULARY, width)
        logits = net.dense(self._normed(net, x, "last"), weights=head, bias=False)
        return net.signature(key, logits=logits, **outputs)


def _mean(net, x):
    options = Options("ReducerOptions", keep_dims=True)
    return net.op("MEAN", [x, net.ints([-1])], (*x.shape[:-1], 1), options)


def _rms_norm(net, x, gain):
    power = net.binary("ADD", _mean(net, net.binary("MUL", x, x)), net.const(1e-5))
    return net.binary("MUL", net.binary("MUL", x, net.op("RSQRT", [power])), gain)


def with_caches(model, passages, backend, suffix=""):
    """Each sample with all its inputs, and its outputs, from a plain run of the whole model."""
    for calls in passages:
        caches = {}
        for sample in calls:
            entry = model.entries[sample.entry]
            inputs = {name: np.zeros(t.shape, np.float32) for name, t in entry.inputs.items()}
            inputs |= caches | sample.inputs
            outputs = dict(backend.run(sample.entry, inputs))
            caches = {name: outputs[name + suffix] for name in inputs.keys() - sample.inputs.keys()}
            yield sample._replace(inputs=inputs), outputs
