"""`ptq export`: the output's suffix chooses the format."""

from collections.abc import Iterable
from pathlib import Path

from ptq.errors import Error
from ptq.export.firmware.files import Exported, save_source, save_stripped
from ptq.export.onnx import save_onnx
from ptq.files import ONNX_FILE, PathLike, check_output
from ptq.formats import read_model
from ptq.targets import load_target, shortcomings
from ptq.text import byte_size

_SOURCE = (".cc", ".cpp", ".cxx")
_NEAR_MISSES = (".c", ".h", ".hh", ".hpp", ".ino")


def export_model(
    model: PathLike | bytes,
    path: PathLike,
    *,
    name: str | None = None,
    strip: bool = False,
    target: PathLike | None = None,
    inputs: Iterable[PathLike | None] = (),
) -> Exported:
    """Writes a .cc file and its header, a stripped .tflite file, or else ONNX.

    No file replaces the model, the target or one of the further `inputs`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in _NEAR_MISSES:
        raise Error(
            f"{path} cannot hold the model's C++; name a .cc file, which gets a .h beside it"
        )
    if name is not None and suffix not in _SOURCE:
        raise Error(
            f"--name is that of a C++ array; write a .cc file instead of {path}, or drop it"
        )
    if suffix == ".tflite" and not strip:
        raise Error(f"{path} would be a mere copy; add --strip, or write a .cc or an .onnx file")
    if strip and suffix not in (".tflite", *_SOURCE):
        raise Error(
            f"--strip is for a .tflite or a .cc file; write one instead of {path}, or drop it"
        )
    graph = read_model(model)
    inputs = [graph.path, target, *inputs]
    if suffix in _SOURCE:
        return save_source(graph, path, load_target(target), inputs, name, strip)
    if strip:
        return save_stripped(graph, path, load_target(target), inputs)
    check_output(path, ONNX_FILE, inputs)
    opset = save_onnx(graph, path, target=target)
    summary = f"Wrote {path}: {byte_size(path.stat().st_size)}, opset {opset}"
    # The kernels of a target that runs .tflite files say nothing about an ONNX file.
    destination = load_target(target)
    warnings = shortcomings(graph, destination) if destination.onnx.given() else []
    return Exported(paths=[str(path)], summary=[summary], warnings=warnings)
