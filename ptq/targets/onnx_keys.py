"""The keys under `onnx` in a target file."""

from ptq.recipe.fields import Section


class OnnxKeys(Section):
    """What `ptq export` changes for the target."""

    fixed_shapes: bool = False
    """The free sizes of inputs become the ones that the file stores."""
    unsigned_int16: bool = False
    """int16 activations become uint16, with a zero point of 32768."""
    node_units: bool = False
    """Each node of a static layer has a QuantizeLinear of its own, and the bias is int32."""
