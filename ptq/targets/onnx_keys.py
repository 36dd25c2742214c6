"""The keys under `onnx` in a target file."""

from ptq.recipe.fields import Section


class OnnxKeys(Section):
    """What `ptq export` changes for the target. The real values stay the same."""

    fixed_shapes: bool = False
    """Free sizes become the ones that the file stores."""
    unsigned_int16: bool = False
    """int16 activations become uint16, with a zero point of 32768."""
    node_units: bool = False
    """Every node of a static operator stands between DequantizeLinear and QuantizeLinear."""
