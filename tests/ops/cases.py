"""A small float model around each operator of the table.

`CASES[key](net)` builds the model, and leaves its samples in `net.data`. A key is the operator's
kind, or `KIND:variant`.
"""

from functools import partial

import numpy as np

from ptq.graph import DType, Model, Operator, Options, Subgraph, Tensor
from ptq.graph.forms import PLAIN

IMAGE, ROWS = (1, 6, 8, 4), (4, 16)
DEPTH, UNITS, STEPS = 64, 32, 3


# An operand is a shape, for an input of noise; a list or a number, for an int32 constant; or a
# function of the net and a name, as these make.
def positive(*shape):
    def make(net, name):
        samples = net.rng.uniform(0.5, 4, (net.count, *shape))
        return net.input(name=name, samples=samples.astype(np.float32))

    return make


def whole(limit, *shape, dtype="int32"):
    def make(net, name):
        samples = net.rng.integers(0, limit, (net.count, *shape))
        return net.input(name=name, samples=samples.astype(dtype))

    return make


def weights(*shape, axis=0):
    return lambda net, name: net.weights(*shape, axis=axis)


def noise(*shape):
    return lambda net, name: net.const(0.3 * net.normal(*shape))


def state(*shape):
    return lambda net, name: Tensor(name, shape, is_variable=True)


def _operands(net, operands):
    def make(operand, name):
        if callable(operand):
            return operand(net, name)
        if isinstance(operand, tuple):
            return net.input(*operand, name=name)
        return None if operand is None else net.ints(operand)

    return [make(operand, f"x{i}" if i else "x") for i, operand in enumerate(operands)]


def _case(operands, shapes=None, table=None, dtypes=(), version=1, **fields):
    """`shapes` is that of the output, or a list of them. By default it is the first input's."""

    def build(kind, net):
        inputs = _operands(net, operands)
        wanted = shapes if isinstance(shapes, list) else [shapes or inputs[0].shape]
        options = table and Options(f"{table}Options", **fields)
        outputs = net.op_n(kind, inputs, wanted, options, version=version)
        for tensor, dtype in zip(outputs, dtypes, strict=False):
            tensor.form = PLAIN[DType(dtype)]
        return net.model(**{f"y{i}" if i else "y": tensor for i, tensor in enumerate(outputs)})

    return build


def _dense_graph(net, name, x):
    """A subgraph of one layer, whose weights are its second input."""
    inputs = [x.like(f"{name}_x", x.form), Tensor(f"{name}_weights", (DEPTH, DEPTH))]
    outer, net.operators = net.operators, []
    y = net.dense(inputs[0], weights=inputs[1], name=f"{name}_y")
    inner, net.operators = net.operators, outer
    return Subgraph(name, inputs, [y], inner)


def _with_callees(net, y, *callees):
    model = net.model(y=y)
    return Model([*model.subgraphs, *callees], model.signatures)


def _if(kind, net):
    x, condition, matrix = _operands(
        net, [(1, DEPTH), whole(2, 1, dtype="bool"), weights(DEPTH, DEPTH)]
    )
    options = Options("IfOptions", then_subgraph_index=1, else_subgraph_index=2)
    y = net.op(kind, [condition, x, matrix], x.shape, options)
    return _with_callees(net, y, _dense_graph(net, "then", x), _dense_graph(net, "else", x))


def _composite(kind, net):
    x, matrix = _operands(net, [(1, DEPTH), weights(DEPTH, DEPTH)])
    options = Options(
        "StableHLOCompositeOptions",
        name="test.dense",
        decomposition_subgraph_index=1,
        composite_attributes=(0, 0, 1, 0, 0, 36, 1),  # An empty flexbuffer map.
    )
    y = net.op(kind, [x, matrix], x.shape, options)
    return _with_callees(net, y, _dense_graph(net, "fallback", x))


def _while(kind, net):
    carried = _operands(net, [(1, DEPTH), weights(DEPTH, DEPTH), [0]])

    def counter_op(kind, counter, operand, dtype, options=None):
        result = Tensor(kind.lower(), (1,), PLAIN[dtype])
        return Operator(kind, [counter, net.ints([operand])], [result], options)

    seen = [tensor.like(f"condition_{i}", tensor.form) for i, tensor in enumerate(carried)]
    less = counter_op("LESS", seen[2], STEPS, DType.BOOL)
    layer, counter = _dense_graph(net, "body", carried[0]), seen[2].like("count", seen[2].form)
    add = counter_op("ADD", counter, 1, DType.INT32, Options("AddOptions"))
    results = [*layer.outputs, layer.inputs[1], *add.outputs]
    body = Subgraph("body", [*layer.inputs, counter], results, [*layer.operators, add])
    outputs = [tensor.like(f"while_{i}", tensor.form) for i, tensor in enumerate(carried)]
    options = Options("WhileOptions", cond_subgraph_index=1, body_subgraph_index=2)
    net.operators.append(Operator(kind, carried, outputs, options))
    return _with_callees(net, outputs[0], Subgraph("condition", seen, less.outputs, [less]), body)


def _variable(kind, net):
    options = Options("VarHandleOptions", container="", shared_name="memory")
    handle = net.op("VAR_HANDLE", [], (), options, dtype="resource")
    net.op_n("ASSIGN_VARIABLE", [handle, net.input(*ROWS)], [])
    return net.model(y=net.op("READ_VARIABLE", [handle], ROWS))


_BOTH, _HALF, _SEQUENCE = [ROWS, ROWS], (1, 3, 4, 4), (1, STEPS, DEPTH)
_STEPPED = (1, STEPS, UNITS)
_GATES = [*4 * [weights(UNITS, DEPTH)], *4 * [weights(UNITS, UNITS)], *3 * [None]]
_LSTM = [*_GATES, *4 * [noise(UNITS)], None, None]
_RNN = [weights(UNITS, DEPTH), weights(UNITS, UNITS), noise(UNITS), state(1, UNITS)]
_MEMORY = 2 * [state(1, UNITS)]
_STRIDE_1, _STRIDE_2 = {"stride_h": 1, "stride_w": 1}, {"stride_h": 2, "stride_w": 2}
_STRIDES_3D = {"stride_d": 1, "stride_h": 2, "stride_w": 1}
_TANH = {"fused_activation_function": "TANH"}
_PADDING, _PADDED = [[0, 0], [1, 2], [2, 1], [0, 0]], (1, 9, 11, 4)
_CHOICE = [whole(2, *ROWS, dtype="bool"), *_BOTH]
_TABLE = weights(20, DEPTH)

# Several kinds in one key share the row.
_ROWS = {
    "CONV_2D": _case(
        [(1, 5, 5, 8), weights(8, 2, 4, 8), noise(8)], (1, 5, 5, 8), "Conv2D", **_STRIDE_1
    ),
    "CONV_2D:grouped": _case(
        [IMAGE, weights(4, 3, 3, 2), noise(4)], _HALF, "Conv2D", version=6, **_STRIDE_2
    ),
    "DEPTHWISE_CONV_2D": _case(
        [IMAGE, weights(1, 3, 3, 8, axis=3), noise(8)],
        (1, 6, 8, 8),
        "DepthwiseConv2D",
        depth_multiplier=2,
        **_STRIDE_1,
    ),
    "FULLY_CONNECTED": _case(
        [(2, DEPTH), weights(UNITS, DEPTH), noise(UNITS)], (2, UNITS), "FullyConnected"
    ),
    "FULLY_CONNECTED:no_bias": _case(
        [(2, DEPTH), weights(UNITS, DEPTH), None], (2, UNITS), "FullyConnected"
    ),
    "TRANSPOSE_CONV": _case(
        [[1, 6, 8, 8], weights(8, 4, 4, 4), _HALF, noise(8)],
        (1, 6, 8, 8),
        "TransposeConv",
        version=3,
        **_STRIDE_2,
    ),
    "BATCH_MATMUL": _case([(2, 4, 16), (2, 16, 8)], (2, 4, 8), "BatchMatMul"),
    "BATCH_MATMUL:weights": _case(
        [(2, 4, DEPTH), weights(DEPTH, UNITS, axis=1)], (2, 4, UNITS), "BatchMatMul"
    ),
    "BATCH_MATMUL:adjoint": _case(
        [(2, 4, DEPTH), weights(UNITS, DEPTH)], (2, 4, UNITS), "BatchMatMul", adj_y=True
    ),
    "EMBEDDING_LOOKUP": _case([whole(20, 5), _TABLE], (5, DEPTH)),
    "GATHER": _case([ROWS, [3, 0, 7]], (4, 3), "Gather", axis=1),
    "GATHER:table": _case([_TABLE, whole(20, 1, 5)], (1, 5, DEPTH), "Gather"),
    "GATHER_ND": _case([IMAGE, [[0, 1], [0, 4]]], (2, 8, 4)),
    "GATHER_ND:table": _case([_TABLE, whole(20, 5, 1)], (5, DEPTH)),
    "CONV_3D": _case(
        [(1, 3, 4, 5, 4), weights(2, 3, 2, 4, 16, axis=4), noise(16)],
        (1, 3, 2, 5, 16),
        "Conv3D",
        **_STRIDES_3D,
        dilation_w_factor=2,
    ),
    "CONV_3D_TRANSPOSE": _case(
        [[1, 3, 4, 5, 16], weights(2, 3, 2, 16, 4, axis=3), (1, 3, 2, 5, 4), noise(16)],
        (1, 3, 4, 5, 16),
        "Conv3D",
        **_STRIDES_3D,
    ),
    "EMBEDDING_LOOKUP_SPARSE": _case(
        [whole(20, 3), [[0, 0], [2, 0], [2, 1]], [3, 2], positive(3), _TABLE],
        (3, DEPTH),
        "EmbeddingLookupSparse",
        combiner=2,
    ),
    "HASHTABLE_LOOKUP": _case(
        [whole(40, 9), [*range(0, 40, 2)], _TABLE], [(9, DEPTH), (9,)], dtypes=["float32", "uint8"]
    ),
    "STABLEHLO_GATHER": _case(
        [_TABLE, whole(20, 5, 1)],
        (5, DEPTH),
        "StablehloGather",
        offset_dims=(1,),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        index_vector_dim=1,
        slice_sizes=(1, DEPTH),
    ),
    "LSTM": _case([(1, DEPTH), *_LSTM, *_MEMORY], (1, UNITS), "LSTM", **_TANH),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _case(
        [_SEQUENCE, *_LSTM, *_MEMORY, *4 * [None]], _STEPPED, "UnidirectionalSequenceLSTM", **_TANH
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _case(
        [_SEQUENCE, *2 * _LSTM, *2 * _MEMORY, *9 * [None]],
        2 * [_STEPPED],
        "BidirectionalSequenceLSTM",
        time_major=False,
        **_TANH,
    ),
    "RNN": _case([(1, DEPTH), *_RNN], (1, UNITS), "RNN", **_TANH),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _case([_SEQUENCE, *_RNN], _STEPPED, "SequenceRNN", **_TANH),
    "BIDIRECTIONAL_SEQUENCE_RNN": _case(
        [_SEQUENCE, *2 * _RNN, *3 * [None]], 2 * [_STEPPED], "BidirectionalSequenceRNN", **_TANH
    ),
    "SVDF": _case(
        [(1, DEPTH), weights(UNITS, DEPTH), weights(UNITS, 4), noise(16), state(1, 4 * UNITS)],
        (1, 16),
        "SVDF",
        rank=2,
        fused_activation_function="RELU",
    ),
    "IF": _if,
    "WHILE": _while,
    "STABLEHLO_COMPOSITE": _composite,
    "ASSIGN_VARIABLE READ_VARIABLE": _variable,
    **{kind: _case(_BOTH, table=kind.title()) for kind in ("ADD", "SUB", "MUL")},
    "ADD:constant": _case([ROWS, noise(16)], table="Add"),
    "MUL:constant": _case([ROWS, noise(16)], table="Mul"),
    "DIV": _case([ROWS, positive(*ROWS)], table="Div"),
    "SQUARED_DIFFERENCE MAXIMUM MINIMUM": _case(_BOTH),
    "EQUAL NOT_EQUAL": _case(2 * [whole(4, *ROWS, dtype="float32")], dtypes=["bool"]),
    "GREATER GREATER_EQUAL LESS LESS_EQUAL": _case(_BOTH, dtypes=["bool"]),
    "ARG_MAX": _case([ROWS, 1], (4,), "ArgMax", ["int32"], output_type=DType.INT32.code),
    "ARG_MIN": _case([ROWS, 1], (4,), "ArgMin", ["int32"], output_type=DType.INT32.code),
    "TOPK_V2": _case([ROWS, 3], 2 * [(4, 3)], dtypes=["float32", "int32"]),
    "MEAN SUM REDUCE_MAX REDUCE_MIN": _case([IMAGE, [1, 2]], (1, 4), "Reducer"),
    "REDUCE_PROD": _case([positive(16, 2), [1]], (16,), "Reducer"),
    "AVERAGE_POOL_2D MAX_POOL_2D": _case(
        [IMAGE], _HALF, "Pool2D", filter_height=3, filter_width=3, **_STRIDE_2
    ),
    "SOFTMAX": _case([ROWS], table="Softmax", beta=1.0),
    "L2_NORMALIZATION": _case([ROWS], table="L2Norm"),
    "LOG_SOFTMAX LOGISTIC TANH HARD_SWISH ELU ABS EXP": _case([ROWS]),
    "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1": _case([ROWS]),
    "LEAKY_RELU": _case([ROWS], table="LeakyRelu", alpha=0.2),
    "PRELU": _case([IMAGE, noise(1, 1, 4)]),
    "GELU": _case([ROWS], table="Gelu"),
    "LOG SQRT RSQRT": _case([positive(*ROWS)]),
    "CONCATENATION": _case([ROWS, positive(4, 8)], (4, 24), "Concatenation", axis=1),
    "PACK": _case(_BOTH, (4, 2, 16), "Pack", values_count=2, axis=1),
    "UNPACK": _case([ROWS], 4 * [(16,)], "Unpack", num=4),
    "SPLIT": _case([1, ROWS], 2 * [(4, 8)], "Split", num_splits=2),
    "SPLIT_V": _case([ROWS, [6, -1], 1], [(4, 6), (4, 10)], "SplitV", num_splits=2),
    "RESHAPE": _case([ROWS, [8, -1]], (8, 8)),
    "SQUEEZE": _case([IMAGE], IMAGE[1:], "Squeeze", squeeze_dims=(0,)),
    "EXPAND_DIMS": _case([ROWS, 1], (4, 1, 16)),
    "TRANSPOSE": _case([IMAGE, [0, 3, 1, 2]], (1, 4, 6, 8)),
    "PAD": _case([IMAGE, _PADDING], _PADDED),
    "PADV2": _case([IMAGE, _PADDING, noise(1)], _PADDED),
    "MIRROR_PAD": _case([IMAGE, _PADDING], _PADDED, "MirrorPad"),
    "SLICE": _case([ROWS, [1, 2], [-1, 8]], (3, 8)),
    "STRIDED_SLICE": _case([ROWS, [1, 2], [0, -2], [1, 2]], (3, 6), "StridedSlice", end_mask=1),
    "SCATTER_ND": _case([[[4], [0], [5], [2]], ROWS, [6, 16]], (6, 16)),
    "TILE": _case([ROWS, [2, 1]], (8, 16)),
    "BROADCAST_TO": _case([ROWS, [2, *ROWS]], (2, *ROWS), version=2),
    "REVERSE_V2": _case([ROWS, [1]]),
    "REVERSE_SEQUENCE": _case([ROWS, [3, 16, 1, 9]], table="ReverseSequence", seq_dim=1),
    "FILL": _case([[*ROWS], ()], ROWS),
    "SELECT SELECT_V2": _case(_CHOICE),
    "DYNAMIC_UPDATE_SLICE": _case([ROWS, (2, 8), [1, 4]]),
    "SPACE_TO_DEPTH": _case([IMAGE], (1, 3, 4, 16), "SpaceToDepth", block_size=2),
    "DEPTH_TO_SPACE": _case([IMAGE], (1, 12, 16, 1), "DepthToSpace", block_size=2),
    "SPACE_TO_BATCH_ND": _case([IMAGE, [2, 2], [[1, 1], [0, 2]]], (4, 4, 5, 4)),
    "BATCH_TO_SPACE_ND": _case([(4, 4, 5, 4), [2, 2], [[1, 1], [0, 2]]], IMAGE),
    "RESIZE_BILINEAR": _case([_HALF, [6, 8]], IMAGE, "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _case([_HALF, [6, 8]], IMAGE, "ResizeNearestNeighbor"),
    "SHAPE": _case([ROWS], (2,), "Shape", ["int32"], out_type=DType.INT32.code),
}
CASES = {
    key: partial(build, key.partition(":")[0])
    for keys, build in _ROWS.items()
    for key in keys.split()
}
