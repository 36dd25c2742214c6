"""A model as C++: an array, and a header with all that a firmware needs to run it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ptq.errors import Error, ModelError
from ptq.export.firmware.arena import ALIGNMENT, arena_of, variable_names
from ptq.files import SOURCE_NOTICE
from ptq.graph import Model, Operator, Tensor
from ptq.text import printable

_TAKEN = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue contract_assert decltype default delete do double dynamic_cast else enum
    explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
    NULL assert errno linux loop main setup size_t std tflite unix
""".split()  # noqa: SIM905
"""C++ keywords, and the names that compilers or any firmware define."""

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


def checked_symbol(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        fault = "is no C++ name: use ASCII letters, digits and _, and start with a letter"
    elif name in _TAKEN:
        fault = "means something else in C++"
    else:
        return name
    raise Error(f"--name {name!r} {fault}; try --name {symbol_for(str(name))}")


def symbol_for(stem: str) -> str:
    """The array's name. It has `model` in it, since names such as `log` are the C library's."""
    name = words(stem) or "model"
    if name[0].isdigit():
        return f"model_{name}"
    return name if "model" in name.lower() else f"{name}_model"


def words(text: str) -> str:
    """Its ASCII letters and digits, with `_` for what stands between them."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", plain))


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


def header(symbol: str, content: bytes, model: Model, original: Model) -> str:
    """The .h file. `model` is what `content` holds, and `original` still has its names."""
    guard = f"PTQ_{symbol}_H"
    parts = [
        [SOURCE_NOTICE],
        [f"#ifndef {guard}", f"#define {guard}"],
        [
            f"{_declaration(symbol, content)};",
            f"constexpr unsigned int {symbol}_size = {len(content)};",
        ],
        _memory(symbol, model),
        *_inputs_and_outputs(symbol, original),
        _operators(symbol, model),
        [f"#endif  // {guard}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _declaration(symbol: str, content: bytes) -> str:
    return f"alignas({ALIGNMENT}) extern const unsigned char {symbol}[{len(content)}]"


def _memory(symbol: str, model: Model) -> Iterator[str]:
    yield "// An estimate for the reference kernels; optimized or custom ones may want more. On the"
    yield f"// device, arena_used_bytes() is exact. Declare the arena alignas({ALIGNMENT})."
    yield f"constexpr unsigned int {symbol}_arena_size = {arena_of(model).nbytes};"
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
