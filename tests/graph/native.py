"""Builds and describes files with the generated schema alone, as a judge of reader and writer."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ptq.formats import model_bytes, read_model

OPS, TYPES = schema.BuiltinOperator, schema.TensorType
_ABSENT_MEANS_EMPTY = {
    *("name", "description", "shape", "inputs", "outputs", "intermediates", "operators"),
    *("signatureDefs", "metadata", "metadataBuffer", "scale", "zeroPoint", "variantTensors"),
}
"""Runtimes read these alike either way. A buffer's data or an option's vector they do not."""


def table(kind, /, **fields):
    made = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


def options(kind, /, **fields):
    """The fields of an operator that hold these options."""
    union = "Options2" if hasattr(schema.BuiltinOptions2, kind) else "Options"
    code = getattr(getattr(schema, f"Builtin{union}"), kind)
    return {f"builtin{union}Type": code, f"builtin{union}": table(kind, **fields)}


def data(values):
    return table("Buffer", data=np.frombuffer(bytes(values), np.uint8))


def dense_model():
    """y = x @ weights.T + bias, with tensors and buffers in that order."""
    weights = np.random.default_rng(0).standard_normal((4, 32)).astype(np.float32)
    tensors = [
        table("Tensor", name="x", shape=[1, 32]),
        table("Tensor", name="weights", shape=[4, 32], buffer=1),
        table("Tensor", name="bias", shape=[4], buffer=2),
        table("Tensor", name="y", shape=[1, 4]),
    ]
    op = table("Operator", inputs=[0, 1, 2], outputs=[3], **options("FullyConnectedOptions"))
    code = OPS.FULLY_CONNECTED
    signature = table(
        "SignatureDef",
        signatureKey="serve",
        inputs=[table("TensorMap", name="in", tensorIndex=0)],
        outputs=[table("TensorMap", name="out", tensorIndex=3)],
    )
    return table(
        "Model",
        version=3,
        description="made for a test",
        operatorCodes=[table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[
            table("SubGraph", name="main", tensors=tensors, inputs=[0], outputs=[3], operators=[op])
        ],
        buffers=[table("Buffer"), data(weights), data(np.arange(4, dtype=np.float32))],
        signatureDefs=[signature],
    )


def packed(model):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def rewritten(content):
    return model_bytes(read_model(content))


def with_archive(content, files, compression=zipfile.ZIP_STORED):
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, compression)
    return file.getvalue()


def attached(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return None
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def meaning(content):
    """All that a file says, without what a writer may choose: places and numbers of buffers."""
    model = _plain(unpacked(content))
    buffers, codes, shared = model.pop("buffers"), model.pop("operatorCodes", []), {}

    def stretch(offset, size):
        return content[offset : offset + size] if offset > 1 else None

    def buffer(index):
        fields = buffers[index]
        found = fields.get("data", stretch(fields["offset"], fields["size"]))
        return None if found is None else (shared.setdefault(index, len(shared)), found)

    for graph in model["subgraphs"]:
        for tensor in graph["tensors"]:
            tensor["buffer"] = buffer(tensor["buffer"])
            parameters = tensor.pop("quantization", {})
            if parameters.keys() & {"scale", "details"}:
                is_per_axis = len(parameters.get("scale", ())) > 1 and len(tensor["shape"]) > 1
                unread = {"min", "max"} if is_per_axis else {"min", "max", "quantizedDimension"}
                tensor["quantization"] = {k: v for k, v in parameters.items() if k not in unread}
        for op in graph.get("operators", []):
            code = dict(codes[op.pop("opcodeIndex")])
            code["builtinCode"] = max(code["builtinCode"], code.pop("deprecatedBuiltinCode"))
            op["code"] = code
            if large := stretch(
                op.pop("largeCustomOptionsOffset"), op.pop("largeCustomOptionsSize")
            ):
                op["customOptions"] = large
    entries = [(entry["name"], entry["buffer"]) for entry in model.get("metadata", [])]
    model["metadata"] = [(name, buffer(i)) for name, i in entries if name != b"buffer_location"]
    model["metadataBuffer"] = [buffer(index) for index in model.get("metadataBuffer", [])]
    return model | {"attached": attached(content)}


def _plain(value):
    """Objects as dicts, without the fields that are absent, or empty to the same effect."""
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if hasattr(value, "__dict__"):
        fields = {key: _plain(field) for key, field in vars(value).items()}
        return {
            key: field
            for key, field in fields.items()
            if field is not None and not (key in _ABSENT_MEANS_EMPTY and field in ([], b""))
        }
    return value
