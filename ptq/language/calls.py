"""How LiteRT-LM calls a language model: its metadata, its signatures and each input's values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ptq.analysis.roles import (
    DECODE,
    EMBEDDERS,
    FED,
    LOCAL_MASKS,
    LOGITS,
    MASKS,
    PARAMETERS,
    POSITIONS,
    PREFILL,
    TOKENS,
)
from ptq.errors import ModelError, extra
from ptq.formats.container import MODEL
from ptq.formats.litertlm import EXTRA, Bundle
from ptq.graph import Array, DType, Model, Signature, Tensor

_HIDDEN = {
    DType.BOOL: False,
    DType.FLOAT16: -45824,
    DType.FLOAT32: -0.7 * float(np.finfo(np.float32).max),
}
"""What a mask holds for a position that may not be seen."""
_UNBOUNDED = 1 << 20


def llm_metadata(bundle: Bundle) -> Any:
    return _message(bundle, "llm_metadata_pb2", "LlmMetadata")


def executor_metadata(bundle: Bundle) -> Any:
    return _message(bundle, "executor_metadata_pb2", "ExecutorMetadata").llm_executor_metadata


def _message(bundle: Bundle, module: str, name: str) -> Any:
    """A metadata section as a protobuf message, which is empty if the bundle has none."""
    message = getattr(extra(f"litert_lm_builder.runtime.proto.{module}", EXTRA), name)()
    if section := bundle.find(f"{name}Proto"):
        try:
            message.ParseFromString(bundle.content(section)[:])
        except extra("google.protobuf.message", EXTRA).DecodeError:
            raise ModelError(
                f"{bundle.label_of(section)} is damaged; export or download it again"
            ) from None
    return message


@dataclass(frozen=True, eq=False)
class Step:
    """A signature that takes the next tokens."""

    entry: int
    signature: Signature
    length: int
    states: dict[str, tuple[str, str]]
    """For each state, by its name in `decode`: the input and the output that hold it here."""


class Calls:
    """The signatures of a language model. It refuses one that it cannot call as LiteRT-LM does."""

    def __init__(self, bundle: Bundle, model: Model) -> None:
        self._label = bundle.label
        self._metadata = executor_metadata(bundle)
        steps = [
            self._step(entry, signature)
            for entry, signature in enumerate(model.entries)
            if signature.inputs.keys() & POSITIONS
        ]
        decode = next((step for step in steps if step.signature.key == DECODE), None)
        if decode is None or decode.length != 1 or LOGITS not in decode.signature.outputs:
            self._refuse(f"it has no signature {DECODE!r} from one position to {LOGITS!r}")
        self.decode = decode
        self.chunks = sorted((s for s in steps if s is not decode), key=lambda step: step.length)
        """The signatures that take several tokens, the shortest first."""
        self.prefills = [s for s in self.chunks if str(s.signature.key).startswith(PREFILL)]
        self.vocabulary = decode.signature.outputs[LOGITS].shape[-1]
        self.context = self._context(steps)
        """How many tokens the caches hold."""
        for name in decode.signature.inputs.keys() & EMBEDDERS:
            if bundle.find(MODEL, EMBEDDERS[name]) is None:
                self._refuse(f"it lacks the section {EMBEDDERS[name]}, which makes {name!r}")

    def inputs(self, step: Step, tokens: Sequence[int], start: int) -> dict[str, Array]:
        """The inputs for some tokens: ids, positions and masks. Further rows are padded."""
        padding = 0, step.length - len(tokens)
        positions = np.pad(start + np.arange(len(tokens)), padding)
        end = start + len(tokens)
        inputs = {}
        for name, tensor in step.signature.inputs.items():
            if name in MASKS:
                values = self._mask(name, tensor, positions, len(tokens))
            elif name in (*TOKENS, *POSITIONS):
                values = np.pad(tokens, padding) if name in TOKENS else positions
            elif name == PARAMETERS:
                values = np.pad([start, end, end], (0, tensor.size - 3)).reshape(tensor.shape)
            else:
                continue
            inputs[name] = np.broadcast_to(values, tensor.shape).astype(tensor.dtype.numpy, "C")
        return inputs

    def _mask(self, name: str, tensor: Tensor, positions: Array, rows: int) -> Array:
        window = self._metadata.attention_mask_settings.sliding_window_size * (name in LOCAL_MASKS)
        keys, ring = np.arange(tensor.shape[-1]), tensor.shape[-1] - len(positions)
        if len(positions) > 1 and 0 < window <= ring:
            # The earlier tokens in a ring buffer, which no passage fills, and then the chunk.
            keys[positions[0] : ring] = _UNBOUNDED
            keys[ring:] += positions[0] - ring
        ago = positions[:, None] - keys
        visible = (ago >= 0) & (ago < (window or _UNBOUNDED))
        visible[rows:] = False
        return np.where(visible, tensor.dtype is DType.BOOL, _HIDDEN[tensor.dtype])

    def _step(self, entry: int, signature: Signature) -> Step:
        inputs, where = signature.inputs, f"of its signature {signature.key!r}"
        length = next(tensor for name, tensor in inputs.items() if name in POSITIONS).size
        for name, tensor in inputs.items():
            if tensor.open_shape != tensor.shape:
                self._refuse(f"the input {name!r} {where} has a dynamic shape")
            if not _fits(name, tensor, length):
                self._refuse(f"the input {name!r} {where} is {tensor.dtype} {list(tensor.shape)}")
        side = DECODE if signature.key == DECODE else PREFILL
        stated = {
            getattr(buffer, f"{side}_input_name"): (
                buffer.decode_input_name,
                getattr(buffer, f"{side}_output_name"),
            )
            for buffer in self._metadata.state_buffers
        }
        states = {}
        for name in (name for name in inputs if name not in FED):
            state, output = stated.get(name, (name, name))
            if output not in signature.outputs:
                self._refuse(f"the input {name!r} {where} is neither made from text nor a cache")
            states[state] = name, output
        return Step(entry, signature, length, states)

    def _context(self, steps: list[Step]) -> int:
        masks = [t for step in steps for name, t in step.signature.inputs.items() if name in MASKS]
        limits = [*(mask.shape[-1] for mask in masks), *_cache_lengths(self.decode.signature)]
        return min(limits or [self._metadata.max_history_size or _UNBOUNDED])

    def _refuse(self, why: str) -> NoReturn:
        raise ModelError(
            f"ptq cannot run {self._label} on text: {why}; "
            "use a recipe like int8-dynamic or int4-dynamic, without data"
        )


def _fits(name: str, tensor: Tensor, length: int) -> bool:
    if name in MASKS:
        return tensor.dtype in _HIDDEN and tensor.shape[-2:-1] == (length,)
    if name in (*TOKENS, *POSITIONS):
        return tensor.shape[-1:] == (length,) == (tensor.size,)
    return name != PARAMETERS or tensor.size >= 3


def _cache_lengths(decode: Signature) -> Iterator[int]:
    """How many positions each cache holds: its size on the axis where its update is shorter."""
    for tensor in decode.outputs.values():
        if (op := tensor.producer) and op.kind == "DYNAMIC_UPDATE_SLICE":
            update = op.operands[1].shape
            yield from (n for n, m in zip(tensor.shape, update, strict=False) if n != m)
