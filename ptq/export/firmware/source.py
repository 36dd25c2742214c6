"""A model as C++: an array, and a header with all that a firmware needs to run it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ptq.errors import ModelError
from ptq.export.firmware.arena import variable_names
from ptq.export.firmware.builds import KERNEL_LIBRARIES
from ptq.export.firmware.footprint import Footprint
from ptq.export.firmware.kernels import ALIGNMENT
from ptq.export.firmware.names import words
from ptq.files import SOURCE_NOTICE
from ptq.graph import Model, Operator, Tensor
from ptq.text import printable

_SIGNAL = """
    Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
    FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window
""".split()  # noqa: SIM905
_CUSTOM = {f"Signal{name}": name for name in _SIGNAL} | {
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLM_DECODE": "Decode",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "ethos-u": "EthosU",
}
_IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}

_ROW = 16
_PIECE = _ROW << 16
_CELLS = np.array([list(b" 0x%02x," % value) for value in range(256)], np.uint8)


def commented(text: str) -> str:
    """Text that is safe in a `//` comment, where a last backslash would join the next line."""
    return "'" + re.sub(r"(?<=\?)(?=\?)|(?<=\*)(?=/)|(?<=/)(?=\*)", r"\\", printable(text)) + "'"


def unregistered(model: Model) -> list[str]:
    """The custom operators for which TFLite Micro's resolver has no method."""
    return sorted({op.custom_code or "" for op in model.operators if not method_of(op)})


def method_of(op: Operator) -> str | None:
    """The method of MicroMutableOpResolver that registers an operator, if there is one."""
    if op.kind == "CUSTOM":
        name = _CUSTOM.get(op.custom_code or "")
    else:
        name = _IRREGULAR.get(op.kind) or words(op.kind.title()).replace("_", "")
    return name and f"Add{name}"


def write_array(file: BinaryIO, symbol: str, content: bytes) -> None:
    """Writes the .cc file. It includes no header, since no #include can spell every file name."""
    file.write(f"{SOURCE_NOTICE}\n\n{_declaration(symbol, content)} = {{\n".encode())
    values = np.frombuffer(content, np.uint8)
    for start in range(0, len(values), _PIECE):
        text, width = _CELLS[values[start : start + _PIECE]].tobytes(), _ROW * _CELLS.shape[1]
        file.writelines(b" %b\n" % text[at : at + width] for at in range(0, len(text), width))
    file.write(b"};\n")


def header(symbol: str, content: bytes, model: Model, original: Model, footprint: Footprint) -> str:
    """The .h file. `model` is what `content` holds, and `original` still has its names."""
    guard = f"PTQ_{symbol}_H"
    parts = [
        [SOURCE_NOTICE],
        [f"#ifndef {guard}", f"#define {guard}"],
        [
            f"{_declaration(symbol, content)};",
            f"constexpr unsigned int {symbol}_size = {len(content)};",
        ],
        _memory(symbol, model, footprint),
        *_inputs_and_outputs(symbol, original),
        _operators(symbol, model),
        [f"#endif  // {guard}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _declaration(symbol: str, content: bytes) -> str:
    return f"alignas({ALIGNMENT}) extern const unsigned char {symbol}[{len(content)}]"


def _memory(symbol: str, model: Model, footprint: Footprint) -> Iterator[str]:
    kernels = KERNEL_LIBRARIES[footprint.kernel_library].description
    yield f"// An estimate for {kernels}; other kernels may want more."
    yield from (f"// It takes {sentence}." for sentence in footprint.other_kernels())
    yield "// arena_used_bytes() can be too little, since AllocateTensors() needs more for a while."
    yield f"// Declare the arena alignas({ALIGNMENT})."
    yield f"constexpr unsigned int {symbol}_arena_size = {footprint.arena_bytes};"
    if count := len(variable_names(model)):
        yield ""
        yield "// Pass MicroResourceVariables::Create(allocator, this count) to the interpreter."
        yield f"constexpr int {symbol}_variable_count = {count};"


def _inputs_and_outputs(symbol: str, model: Model) -> Iterator[list[str]]:
    main = model.subgraphs[0]
    entries = [entry for entry in model.signatures if entry.subgraph is main][:1]
    yield ["// Inputs and outputs go by their position. real = scale * (stored - zero_point)"]
    for side, tensors, named in (
        ("input", main.inputs, [entry.inputs for entry in entries]),
        ("output", main.outputs, [entry.outputs for entry in entries]),
    ):
        names = {tensor: name for each in named for name, tensor in each.items()}
        taken: set[str] = set()
        for position, tensor in enumerate(tensors):
            name = names.get(tensor, tensor.name)
            title = f"{side.title()} {position}" + f", {commented(name)}" * bool(name)
            lines = [f"// {title}: {tensor.dtype}", *_tensor(f"{symbol}_{side}{position}", tensor)]
            # Converters order them at will, so a firmware should find them by name.
            if len(tensors) > 1 and (label := words(name)):
                while label in taken:
                    label += f"_{position}"
                taken.add(label)
                lines.append(f"constexpr int {symbol}_{side}_{label}_index = {position};")
            yield lines


def _tensor(prefix: str, tensor: Tensor) -> Iterator[str]:
    form = tensor.form
    if not np.isfinite(form.scale).all():
        raise ModelError(f"the scale of {tensor} is not finite; quantize the model again")
    yield f"constexpr int {prefix}_shape[] = {{{', '.join(map(str, tensor.shape or (1,)))}}};"
    yield f"constexpr int {prefix}_count = {tensor.size};"
    scales = [f"{scale!s}f" for scale in form.scale] or ["1.0f"]
    zero_points = list(map(str, np.broadcast_to(form.zero_point, len(scales))))
    for kind, name, values in (("float", "scale", scales), ("int", "zero_point", zero_points)):
        value = f" = {values[0]}" if len(values) == 1 else f"[] = {{{', '.join(values)}}}"
        yield f"constexpr {kind} {prefix}_{name}{value};"


def _operators(symbol: str, model: Model) -> Iterator[str]:
    methods = sorted(set(filter(None, map(method_of, model.operators))))
    others = unregistered(model)
    yield f"// For a MicroMutableOpResolver<{symbol}_op_count>."
    yield f"constexpr unsigned int {symbol}_op_count = {len(methods) + len(others)};"
    yield ""
    yield "template <typename Resolver>"
    yield f"void {symbol}_register_ops(Resolver& {'resolver' if methods else '/* unused */'}) {{"
    yield from (f"  resolver.{method}();" for method in methods)
    yield from (f"  // Register {commented(name)} yourself, with AddCustom." for name in others)
    yield "}"
