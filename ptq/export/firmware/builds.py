"""The builds of TFLite Micro for which ptq plans an arena: their kernels and their pointers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ptq.export.firmware import cmsis_nn, kernels
from ptq.export.firmware.kernels import Needs
from ptq.graph import Operator


class RecordSizes(NamedTuple):
    """The bytes of the interpreter's records."""

    pointer: int
    allocators: int
    """This includes the padding between the allocators and what follows."""
    subgraph: int
    tensor: int
    node: int
    full_tensor: int
    """A TfLiteTensor, which kernels get while they prepare, and firmware for inputs and outputs."""
    quantization: int
    request: int
    """A kernel's request for a scratch buffer."""
    lifetime: int


_64_BITS = RecordSizes(
    pointer=8,
    allocators=504,
    subgraph=24,
    tensor=24,
    node=64,
    full_tensor=64,
    quantization=24,
    request=16,
    lifetime=32,
)
_32_BITS = RecordSizes(
    pointer=4,
    allocators=320,
    subgraph=12,
    tensor=12,
    node=32,
    full_tensor=40,
    quantization=12,
    request=12,
    lifetime=24,
)


class MicroBuild(NamedTuple):
    sizes: RecordSizes
    needs_of: Callable[[Operator], Needs]


class KernelLibrary(NamedTuple):
    description: str
    builds: list[MicroBuild]
    """The arena has to do for each of them."""


REFERENCE = "reference"
KERNEL_LIBRARIES = {
    REFERENCE: KernelLibrary(
        "TFLite Micro's reference kernels", [MicroBuild(_64_BITS, kernels.needs_of)]
    ),
    "cmsis-nn": KernelLibrary(
        "CMSIS-NN on any Cortex-M",
        [MicroBuild(_32_BITS, partial(cmsis_nn.needs_of, core=core)) for core in cmsis_nn.Core],
    ),
}
"""By the value of a target's `kernel_library`."""
