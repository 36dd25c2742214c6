"""A tiny transformer with seeded weights, packed as a bundle by the makers' own builder."""

import io
import json
from dataclasses import dataclass

import litert_lm_builder
import numpy as np
import sentencepiece
from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from ptq.formats import model_bytes
from ptq.graph import Model, Options, Tensor
from tests.builder import Net

WIDTH, HIDDEN, HEADS, VOCABULARY, BLOCKS = 64, 96, 2, 96, 3
DEPTH = WIDTH // HEADS
WORDS = "the a cat dog bird sat ran flew on over under mat roof tree and then slept".split()  # noqa: SIM905
TEXT = [" ".join(np.random.default_rng(seed).choice(WORDS, 30)) for seed in range(6)]
_ARG_MAX = Options("ArgMaxOptions", output_type=2)
Part = litert_lm_builder.TfLiteModelType


@dataclass(frozen=True)
class Tiny:
    prefills: tuple[int, ...] = (16,)
    context: int = 64
    mask: str | None = "float32"
    names: tuple[str, str, str] = ("tokens", "input_pos", "mask")
    ring: int = 0
    """With one, the first block's caches are ring buffers of this length, with a shorter window."""
    is_split: bool = False
    """Signatures give only the new keys and values, and an auxiliary model does the rest."""
    has_embedder: bool = False
    is_sentencepiece: bool = False
    has_executor_metadata: bool = True

    def save(self, folder, tokenizers=None, **parts):
        """`parts` has further sections: a model's bytes by its type, or `weights` or `blob`.

        `tokenizers` says for each model type, or None, whether its tokenizer is SentencePiece.
        """
        folder.mkdir(exist_ok=True)

        def file(name, content):
            (folder / name).write_bytes(content)
            return str(folder / name)

        builder = litert_lm_builder.LitertLmFileBuilder()
        builder.add_llm_metadata(file("llm.pb", self._llm_metadata()))
        if self.has_executor_metadata:
            builder.add_executor_metadata(file("executor.pb", self._executor_metadata()))
        for name, is_sentencepiece in (tokenizers or {None: self.is_sentencepiece}).items():
            part = name and Part[name.upper()]
            if is_sentencepiece:
                builder.add_sentencepiece_tokenizer(
                    file("tokenizer.model", sentencepiece_model()), part
                )
            else:
                builder.add_hf_tokenizer(file("tokenizer.json", hugging_face()), part)
        models = {"prefill_decode": self.main()}
        if self.has_embedder:
            models["embedder"] = _embedder()
        if self.is_split:
            lengths = self._lengths().items()
            models["aux"] = _model([s for each in lengths for s in self._auxiliary(*each)])
        for name, content in (models | parts).items():
            if name == "blob":
                builder.add_generic_binary_data(file(name, content))
            elif name == "weights":
                builder.add_tflite_weights(file(name, b"weights"), Part[content.upper()])
            else:
                builder.add_tflite_model(file(f"{name}.tflite", content), Part[name.upper()])
        with (path := folder / "tiny.litertlm").open("wb") as stream:
            builder.build(stream)
        return path

    def main(self):
        weights = _Weights()
        return _model([self._signature(key, n, weights) for key, n in self._lengths().items()])

    def uncached(self):
        """The same model as one signature, from the tokens of a whole passage to their logits."""
        return _model([self._signature("serving_default", self.context, _Weights())])

    def _lengths(self):
        return {f"prefill_{length}": length for length in self.prefills} | {"decode": 1}

    def _held(self, block):
        return self.ring if self.ring and block == 0 else self.context

    def _signature(self, key, length, weights):
        is_cached = key != "serving_default"
        net, outputs = _Net(), {}

        def dense(x, name, units):
            return net.dense(x, weights=weights.get(name, units, x.shape[-1]), bias=False)

        def heads(x, order):
            x = net.reshape(x, 1, length, HEADS, DEPTH)
            return net.op("TRANSPOSE", [x, net.ints(order)], [x.shape[axis] for axis in order])

        def cached(letter, block, update, axis):
            if not is_cached:
                return update
            name, is_ring = f"kv_cache_{letter}_{block}", self.ring and block == 0
            cache = net.cache(name, update.shape, axis, self._held(block))
            if self.is_split:
                outputs[f"kv_slice_{letter}_{block}"] = update
            else:
                write = net.ring_write if is_ring else net.write
                outputs[name] = write(cache, update, positions, axis)
                if length == 1 or not is_ring:
                    return outputs[name]
            return net.join(cache, update, axis)

        if self.has_embedder:
            x = net.fed("embeddings", np.float32, 1, length, WIDTH)
        else:
            x = _lookup(net, net.fed(self.names[0], np.int32, 1, length), weights)
        if self.is_split:
            x = net.binary("ADD", x, net.fed("pos_emb", np.float32, length, WIDTH))
            local = mask = net.fed("mask_global", np.float32, 1, 1, length, self.context + length)
        else:
            positions = net.ints(range(length))
            positions = net.fed(self.names[1], np.int32, length) if is_cached else positions
            x = net.binary("ADD", x, self._places(net, positions, weights))
            local = mask = self._mask(net, positions, length)
        if self.ring:
            local = net.fed(
                "local_mask", np.float32, 1, 1, length, self.ring + length * (length > 1)
            )
        for i in range(BLOCKS):
            h = _norm(net, x, weights.get(f"gain{i}", WIDTH))
            keys = cached("k", i, heads(dense(h, f"k{i}", WIDTH), (0, 2, 1, 3)), 2)
            values = cached("v", i, heads(dense(h, f"v{i}", WIDTH), (0, 2, 3, 1)), 3)
            if key.startswith("prefill") and i == BLOCKS - 1:
                return net.signature(key, **outputs)
            scores = net.product(heads(dense(h, f"q{i}", WIDTH), (0, 2, 1, 3)), keys)
            scores = net.binary("MUL", scores, net.const(DEPTH**-0.5))
            mixed = net.product(
                net.softmax(net.binary("ADD", scores, mask if i else local)), values
            )
            mixed = net.op("TRANSPOSE", [mixed, net.ints((0, 2, 1, 3))], (1, length, HEADS, DEPTH))
            x = net.binary("ADD", x, dense(net.reshape(mixed, *x.shape), f"o{i}", WIDTH))
            h = _norm(net, x, weights.get(f"second_gain{i}", WIDTH))
            gate = net.op("LOGISTIC", [dense(h, f"gate{i}", HIDDEN)])
            h = net.binary("MUL", gate, dense(h, f"up{i}", HIDDEN))
            x = net.binary("ADD", x, dense(h, f"down{i}", WIDTH))
        logits = dense(_norm(net, x, weights.get("last_gain", WIDTH)), "table", VOCABULARY)
        return net.signature(key, logits=logits, **outputs)

    def _places(self, net, positions, weights):
        inputs = [weights.get("places", self.context, WIDTH), positions]
        return net.op("GATHER", inputs, (positions.size, WIDTH), Options("GatherOptions"))

    def _mask(self, net, positions, length):
        shape = 1, 1, length, self.context
        if self.mask:
            mask = net.fed(self.names[2], self.mask, *shape)
        else:
            rows = net.op("RESHAPE", [positions, net.ints((length, 1))], (length, 1), dtype="int32")
            columns = net.ints(np.arange(self.context).reshape(1, 1, 1, -1))
            mask = net.op("GREATER_EQUAL", [rows, columns], shape, dtype="bool")
        if self.mask == "float32":
            return mask
        return net.op("SELECT_V2", [mask, net.const(0), net.const(-1e30)], shape)

    def _auxiliary(self, key, length):
        net = _Net()
        places = self._places(net, net.fed("input_pos", np.int32, length), _Weights())
        yield net.signature(f"{key}_rope", pos_emb=places)

        net, shape = _Net(), (1, 1, length, self.context)
        columns = net.ints(np.broadcast_to(np.arange(self.context), shape))
        earlier = net.op("LESS", [columns, net.fed("time_step", np.int32)], dtype="bool")
        earlier = net.op("SELECT_V2", [earlier, net.const(0), net.const(-100)])
        own = net.const(100 * np.tri(length)[None, None] - 100)
        yield net.signature(f"{key}_mask", mask_global=net.join(earlier, own, 3))

        net, caches = _Net(), {}
        positions = net.fed("input_pos", np.int32, length)
        for i in range(BLOCKS):
            for letter, axis, sizes in (("k", 2, (length, DEPTH)), ("v", 3, (DEPTH, length))):
                update = net.fed(f"kv_slice_{letter}_{i}", np.float32, 1, HEADS, *sizes)
                cache = net.cache(f"kv_cache_{letter}_{i}", update.shape, axis, self.context)
                caches[cache.name] = net.write(cache, update, positions, axis)
        yield net.signature(f"{key}_cache_update", **caches)

    def _llm_metadata(self):
        metadata = llm_metadata_pb2.LlmMetadata(max_num_tokens=self.context)
        metadata.start_token.token_str = "<s>"
        metadata.stop_tokens.add().token_ids.ids.append(2)
        metadata.llm_model_type.generic_model.SetInParent()
        return metadata.SerializeToString()

    def _executor_metadata(self):
        metadata = executor_metadata_pb2.ExecutorMetadata()
        metadata.llm_executor_metadata.max_history_size = self.context
        if self.ring:
            settings = metadata.llm_executor_metadata.attention_mask_settings
            settings.sliding_window_size = self.ring - 2
        for i in range(BLOCKS):
            reach = "LOCAL" if self._held(i) < self.context else "GLOBAL"
            for letter, kind, axis in (("k", "KEY", 2), ("v", "VALUE", 3)):
                sides = ("prefill_input", "prefill_output", "decode_input", "decode_output")
                metadata.llm_executor_metadata.state_buffers.add(
                    **{f"{side}_name": f"kv_cache_{letter}_{i}" for side in sides},
                    type=f"TYPE_{reach}_{kind}_CACHE",
                    sequence_axis=axis,
                    maximum_sequence_length=self._held(i),
                )
        return metadata.SerializeToString()


class _Net(Net):
    def fed(self, name, dtype, *shape):
        return self.input(name=name, samples=np.zeros((1, *shape), dtype))

    def cache(self, name, shape, axis, length):
        return self.fed(name, np.float32, *shape[:axis], length, *shape[axis + 1 :])

    def product(self, a, b):
        options = Options("BatchMatMulOptions", adj_y=True)
        return self.op("BATCH_MATMUL", [a, b], (*a.shape[:3], b.shape[2]), options)

    def join(self, a, b, axis):
        shape = [n + b.shape[axis] * (i == axis) for i, n in enumerate(a.shape)]
        return self.op("CONCATENATION", [a, b], shape, Options("ConcatenationOptions", axis=axis))

    def write(self, cache, update, positions, axis):
        first = self.op("SLICE", [positions, self.ints([0]), self.ints([1])], (1,), dtype="int32")
        along = self.ints(np.arange(4) == axis)
        corner = self.op("MUL", [first, along], (4,), Options("MulOptions"), "int32")
        return self.op("DYNAMIC_UPDATE_SLICE", [cache, update, corner])

    def ring_write(self, cache, update, positions, axis):
        """Each slot takes the row whose position it holds. Padding has position 0, and is last."""
        ring, length = cache.shape[axis], positions.size
        slots = self.op("FLOOR_MOD", [positions, self.ints(ring)], dtype="int32")
        column = self.ints(np.arange(ring)[:, None])
        hits = self.op("EQUAL", [slots, column], (ring, length), dtype="bool")
        real = self.op("GREATER_EQUAL", [positions, self.ints(range(length))], dtype="bool")
        hits = self.op("CAST", [self.op("LOGICAL_AND", [hits, real], dtype="bool")])
        rows = self.op("ARG_MAX", [hits, self.ints(1)], (ring,), _ARG_MAX, "int32")
        routed = self.op("GATHER", [update, rows], cache.shape, Options("GatherOptions", axis=axis))
        taken = self.op("SUM", [hits, self.ints([1])], (ring,), Options("ReducerOptions"))
        taken = self.reshape(taken, *(ring if i == axis else 1 for i in range(4)))
        is_taken = self.op("GREATER", [taken, self.const(0)], dtype="bool")
        return self.op("SELECT_V2", [is_taken, routed, cache], cache.shape)


def _model(signatures):
    return model_bytes(Model([each.subgraph for each in signatures], signatures))


class _Weights:
    """Each signature has tensors of its own, on the same buffers."""

    def __init__(self):
        self._made = {}

    def get(self, name, *shape):
        if name not in self._made:
            noise = np.random.default_rng(list(name.encode())).standard_normal(shape)
            values = noise / np.sqrt(shape[1]) if len(shape) > 1 else 1 + 0.2 * noise
            self._made[name] = Tensor.constant(name, values.astype(np.float32))
        return Tensor(name, shape, buffer=self._made[name].buffer)


def _lookup(net, tokens, weights):
    length = tokens.shape[1]
    ids = net.op("RESHAPE", [tokens, net.ints([length])], (length,), dtype="int32")
    rows = net.op(
        "EMBEDDING_LOOKUP", [ids, weights.get("table", VOCABULARY, WIDTH)], (length, WIDTH)
    )
    return net.reshape(rows, 1, length, WIDTH)


def _norm(net, x, gain):
    options = Options("ReducerOptions", keep_dims=True)
    mean = net.op("MEAN", [net.binary("MUL", x, x), net.ints([2])], (*x.shape[:2], 1), options)
    inverse = net.op("RSQRT", [net.binary("ADD", mean, net.const(1e-6))])
    return net.binary("MUL", net.binary("MUL", x, inverse), gain)


def _embedder():
    net = Net(count=1)
    tokens = net.input(name="token_ids", samples=np.zeros((1, 1, 1), np.int32))
    return _model([net.signature("embedder", embeddings=_lookup(net, tokens, _Weights()))])


def hugging_face():
    """A tokenizer.json. A bundle's metadata has the same start token."""
    words = ["<unk>", "<s>", "</s>", *WORDS]
    words += [f"word{i}" for i in range(len(words), VOCABULARY)]
    vocabulary = {word: i for i, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    content = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    content["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    return json.dumps(content).encode()


def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXT, "jumpy wizards vex quick gnomes boxing kegs"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        minloglevel=2,
    )
    return model.getvalue()
