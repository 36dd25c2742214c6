"""The object graph of a model, and the only code that knows flatbuffers."""

from ptq.graph.buffers import Buffer
from ptq.graph.dtypes import Array, DType
from ptq.graph.editing import Editor
from ptq.graph.forms import FLOAT, Form
from ptq.graph.model import Model, Operator, Signature, Subgraph, Tensor
from ptq.graph.options import Options
from ptq.graph.reader import OPERATOR_NAMES, read_model
from ptq.graph.writer import ModelFile, model_bytes, model_size, save_model

__all__ = [
    "FLOAT",
    "OPERATOR_NAMES",
    "Array",
    "Buffer",
    "DType",
    "Editor",
    "Form",
    "Model",
    "ModelFile",
    "Operator",
    "Options",
    "Signature",
    "Subgraph",
    "Tensor",
    "model_bytes",
    "model_size",
    "read_model",
    "save_model",
]
