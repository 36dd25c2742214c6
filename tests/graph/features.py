"""Things that a file can hold. Each function adds one to the model of `native.dense_model`."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.graph.native import OPS, TYPES, data, dense_model, options, table

FEATURES = {}


def feature(change):
    FEATURES[change.__name__] = change
    return change


def having(*names):
    model = dense_model()
    for name in names:
        FEATURES[name](model, model.subgraphs[0])
    return model


def _append(items, item):
    items.append(item)
    return len(items) - 1


def _tensor(model, content=None, **fields):
    buffer = 0 if content is None else _append(model.buffers, data(content))
    return _append(model.subgraphs[0].tensors, table("Tensor", buffer=buffer, **fields))


def _operator(model, code, custom=None, version=1, inputs=(3,), **fields):
    entry = table(
        "OperatorCode",
        builtinCode=code,
        deprecatedBuiltinCode=min(code, 127),
        customCode=custom,
        version=version,
    )
    index, output = _append(model.operatorCodes, entry), _tensor(model, shape=[1, 4])
    op = table("Operator", opcodeIndex=index, inputs=list(inputs), outputs=[output], **fields)
    model.subgraphs[0].operators.append(op)


def _callee(model):
    tensors = [table("Tensor", name="through", shape=[1, 4])]
    graph = table("SubGraph", tensors=tensors, inputs=[0], outputs=[0], debugMetadataIndex=2)
    return _append(model.subgraphs, graph)


@feature
def no_signature(model, graph):
    model.signatureDefs = []


@feature
def old_opcode_field_only(model, graph):
    model.operatorCodes[0].builtinCode = 0


@feature
def second_signature_with_shared_weights(model, graph):
    other = dense_model()
    other.signatureDefs[0].signatureKey = "other"
    other.signatureDefs[0].subgraphIndex = _append(model.subgraphs, other.subgraphs[0])
    model.signatureDefs.append(other.signatureDefs[0])


@feature
def signature_in_another_order(model, graph):
    graph.inputs.append(extra := _tensor(model, name="extra", shape=[1]))
    model.signatureDefs[0].inputs.insert(0, table("TensorMap", name="z", tensorIndex=extra))


@feature
def metadata(model, graph):
    entries = {"min_runtime_version": b"1.5.0".ljust(16, b"\0"), "odd": b"abc", "empty": b""}
    model.metadata = [
        table("Metadata", name=name, buffer=_append(model.buffers, data(content)))
        for name, content in entries.items()
    ]
    model.metadataBuffer = [_append(model.buffers, data(b"nameless"))]


@feature
def custom_operators(model, graph):
    _operator(model, OPS.CUSTOM, "First", customOptions=[1, 0, 255], customOptionsFormat=0)
    _operator(model, OPS.CUSTOM, "Second", 3, mutatingVariableInputs=[True], debugMetadataIndex=0)


@feature
def operator_newer_than_the_schema(model, graph):
    _operator(model, 999)


@feature
def two_versions_and_an_absent_operand(model, graph):
    fields = options("FullyConnectedOptions", fusedActivationFunction=3, keepNumDims=True)
    _operator(model, OPS.FULLY_CONNECTED, version=6, inputs=[0, 1, -1], **fields)


@feature
def options_with_vectors_and_text(model, graph):
    _operator(model, OPS.RESHAPE, **options("ReshapeOptions", newShape=[-1, 4]))
    _operator(model, OPS.BUCKETIZE, **options("BucketizeOptions", boundaries=[0.1, 2.5]))
    _operator(model, OPS.VAR_HANDLE, **options("VarHandleOptions", sharedName="état"))


@feature
def second_options_union(model, graph):
    fields = options(
        "StableHLOCompositeOptions",
        name="odml.thing",
        decompositionSubgraphIndex=_callee(model),
        compositeAttributes=[0, 200, 7],
    )
    _operator(model, OPS.STABLEHLO_COMPOSITE, **fields)


@feature
def control_flow(model, graph):
    first, second = _callee(model), _callee(model)
    fields = options("WhileOptions", condSubgraphIndex=first, bodySubgraphIndex=second)
    _operator(model, OPS.WHILE, **fields)


@feature
def shapes(model, graph):
    graph.tensors[0].shapeSignature = [-1, 32]
    _tensor(model, name="scalar", shape=[], hasRank=True)
    _tensor(model, name="unranked", hasRank=False)
    _tensor(model, name="nothing", shape=[0, 3], hasRank=True)


@feature
def odd_names(model, graph):
    for name in ("", "twin", "twin", "größe\n\x1b"):
        _tensor(model, name=name, shape=[1])


@feature
def variables_and_intermediates(model, graph):
    state = _tensor(model, name="state", shape=[1, 4], isVariable=True)
    _operator(model, OPS.LSTM, inputs=[3, state], intermediates=[_tensor(model, name="gate")])


@feature
def variants_and_strings(model, graph):
    inner = table("VariantSubType", shape=[2, 3], type=TYPES.INT32, hasRank=True)
    _tensor(model, type=TYPES.VARIANT, variantTensors=[inner])
    _tensor(model, np.int32([1, 12, 14]).tobytes() + b"hi", type=TYPES.STRING, shape=[1])


@feature
def sparsity(model, graph):
    rows = table("DimensionMetadata", denseSize=2)
    columns = table(
        "DimensionMetadata",
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Uint8Vector,
        arraySegments=table("Uint8Vector", values=[0, 1, 2]),
        arrayIndicesType=schema.SparseIndexVector.Uint16Vector,
        arrayIndices=table("Uint16Vector", values=[5, 300]),
    )
    layout = table("SparsityParameters", traversalOrder=[0, 1], dimMetadata=[rows, columns])
    _tensor(model, np.float32([1, 2]), shape=[2, 400], sparsity=layout)


@feature
def quantization(model, graph):
    per_tensor = table("QuantizationParameters", scale=[0.1], zeroPoint=[200])
    per_axis = table(
        "QuantizationParameters", scale=[1, 2, 3], zeroPoint=[0, -1, 1], quantizedDimension=1
    )
    _tensor(model, shape=[4], type=TYPES.UINT8, quantization=per_tensor)
    _tensor(model, range(6), shape=[2, 3], type=TYPES.INT8, quantization=per_axis)


@feature
def blockwise(model, graph):
    scales = _tensor(model, np.float16([1, 2, 0.5, 4]), shape=[2, 2], type=TYPES.FLOAT16)
    parameters = table(
        "QuantizationParameters",
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=table("BlockwiseQuantization", scales=scales, zeroPoints=-1, blockSize=2),
    )
    _tensor(model, b"\x21\xf7\x08\x11", shape=[2, 4], type=TYPES.INT4, quantization=parameters)


@feature
def one_buffer_in_two_shapes(model, graph):
    graph.tensors.append(table("Tensor", name="flat", shape=[128], buffer=1))


@feature
def constants_without_values(model, graph):
    _tensor(model, b"", name="shape_of_a_scalar", shape=[0], type=TYPES.INT32)
    _tensor(model, b"", name="no_rows", shape=[0, 4])


@feature
def empty_vectors(model, graph):
    _operator(model, OPS.RESHAPE, **options("ReshapeOptions", newShape=[]))
    _operator(model, OPS.RESHAPE, **options("ReshapeOptions"))
    _operator(model, OPS.CUSTOM, "Bare", customOptions=[], mutatingVariableInputs=[])
    _tensor(model, name="scalar_signature", shape=[], shapeSignature=[])
