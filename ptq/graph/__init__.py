"""The object graph of a model: subgraphs, operators, tensors and their forms."""

from ptq.graph.buffers import Buffer
from ptq.graph.editing import Editor
from ptq.graph.forms import FLOAT, Array, DType, Form
from ptq.graph.model import Model, Operator, Signature, Subgraph, Tensor
from ptq.graph.options import Options

__all__ = [
    "FLOAT",
    "Array",
    "Buffer",
    "DType",
    "Editor",
    "Form",
    "Model",
    "Operator",
    "Options",
    "Signature",
    "Subgraph",
    "Tensor",
]
