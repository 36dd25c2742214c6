"""The tables of the .tflite format that the graph models."""

from ptq.formats.flat import OFFSET, Layout

IDENTIFIER = b"TFL3"
VERSION = 3
BLOCKWISE_DETAILS = 2

MODEL = Layout(
    "Model",
    version="I",
    operator_codes=OFFSET,
    subgraphs=OFFSET,
    description=OFFSET,
    buffers=OFFSET,
    metadata_buffer=OFFSET,
    metadata=OFFSET,
    signature_defs=OFFSET,
    external_buffer_groups=OFFSET,
    external_buffers=OFFSET,
)
OPERATOR_CODE = Layout(
    "OperatorCode",
    deprecated_builtin_code="b",
    custom_code=OFFSET,
    version=("i", 1),
    builtin_code="i",
)
SUBGRAPH = Layout(
    "SubGraph",
    tensors=OFFSET,
    inputs=OFFSET,
    outputs=OFFSET,
    operators=OFFSET,
    name=OFFSET,
    debug_metadata_index=("i", -1),
)
TENSOR = Layout(
    "Tensor",
    shape=OFFSET,
    type="B",
    buffer="I",
    name=OFFSET,
    quantization=OFFSET,
    is_variable="?",
    sparsity=OFFSET,
    shape_signature=OFFSET,
    has_rank="?",
    variant_tensors=OFFSET,
    external_buffer="I",
)
QUANTIZATION = Layout(
    "QuantizationParameters",
    min=OFFSET,
    max=OFFSET,
    scale=OFFSET,
    zero_point=OFFSET,
    details_type="B",
    details=OFFSET,
    quantized_dimension="i",
)
BLOCKWISE = Layout(
    "BlockwiseQuantization", scales="i", zero_points="i", block_size="i", block_shape=OFFSET
)
OPERATOR = Layout(
    "Operator",
    opcode_index="I",
    inputs=OFFSET,
    outputs=OFFSET,
    builtin_options_type="B",
    builtin_options=OFFSET,
    custom_options=OFFSET,
    custom_options_format="b",
    mutating_variable_inputs=OFFSET,
    intermediates=OFFSET,
    large_custom_options_offset="Q",
    large_custom_options_size="Q",
    builtin_options_2_type="B",
    builtin_options_2=OFFSET,
    debug_metadata_index=("i", -1),
)
OPTIONS_FIELDS = ("builtin_options", "builtin_options_2")
BUFFER = Layout("Buffer", data=OFFSET, offset="Q", size="Q")
METADATA = Layout("Metadata", name=OFFSET, buffer="I")
SIGNATURE = Layout(
    "SignatureDef",
    inputs=OFFSET,
    outputs=OFFSET,
    signature_key=OFFSET,
    deprecated_tag=OFFSET,
    subgraph_index="I",
)
TENSOR_MAP = Layout("TensorMap", name=OFFSET, tensor_index="I")
