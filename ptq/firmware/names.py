"""Names in C++: of the array, of the resolver's methods, and users' text in comments."""

import re
import unicodedata

from ptq.errors import Error
from ptq.graph import Model, Operator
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
"""Keywords, and what compilers or any firmware define."""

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


def checked_symbol(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        fault = "is no C++ name: use ASCII letters, digits and _, and start with a letter"
    elif name in _TAKEN:
        fault = "means something else in C++"
    else:
        return name
    raise Error(f"--name {name!r} {fault}; try --name {symbol_for(str(name))}")


def symbol_for(stem: str) -> str:
    """Global names such as `log` or `index` are the C library's, so each has `model` in it."""
    name = words(stem) or "model"
    if name[0].isdigit():
        return f"model_{name}"
    return name if "model" in name.lower() else f"{name}_model"


def words(text: str) -> str:
    """Its ASCII letters and digits, with `_` for what stands between them."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall("[A-Za-z0-9]+", plain))


def commented(text: str) -> str:
    """For a `//` comment. The closing quote keeps a backslash from joining the next line to it."""
    return "'" + re.sub(r"(?<=\?)(?=\?)|(?<=\*)(?=/)|(?<=/)(?=\*)", r"\\", printable(text)) + "'"


def unregistered(model: Model) -> list[str]:
    """The custom operators for which TFLite Micro's resolver has no method."""
    return sorted({op.custom_code or "" for op in model.operators if not method_of(op)})


def method_of(op: Operator) -> str | None:
    """That of MicroMutableOpResolver which registers it; None if the firmware has to bring it."""
    if op.kind == "CUSTOM":
        name = _CUSTOM.get(op.custom_code or "")
    else:
        name = _IRREGULAR.get(op.kind) or words(op.kind.title()).replace("_", "")
    return name and f"Add{name}"
