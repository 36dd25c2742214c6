"""Writes a model as ONNX, with QuantizeLinear and DequantizeLinear."""

from ptq.errors import extra
from ptq.files import ONNX_FILE, PathLike, atomic_output, check_output
from ptq.graph import Model

__all__ = ["save_onnx"]


def save_onnx(model: Model, path: PathLike, target: PathLike | None = None) -> int:
    """Writes the file, and returns its opset. `target` is a built-in name or a file."""
    extra("onnx", "onnx")
    from ptq.export.onnx.conversion import to_onnx
    from ptq.targets import load_target

    check_output(path, ONNX_FILE, [model.path])
    proto = to_onnx(model, load_target(target).onnx if target else None)
    with atomic_output(path, ONNX_FILE, [model.path]) as file:
        file.write(proto.SerializeToString())
    return int(proto.opset_import[0].version)
