"""What each output position of a weighted operator reads, as rows of a matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ptq.graph import Array

Pair = tuple[int, int]


class Patches(NamedTuple):
    """The geometry of a layer's input. The defaults describe a plain matrix product."""

    depth: int
    """Input channels of one group."""
    groups: int = 1
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    same_padding: bool = False
    upsamples: bool = False
    """A transposed convolution: the stride spreads the input out."""
    channels_first: bool = False
    """A matrix product that sums over the last axis but one."""

    @property
    def width(self) -> int:
        """How many inputs one output reads."""
        return self.depth * self.kernel[0] * self.kernel[1]

    def of(self, x: Array) -> Array:
        """[groups, positions, width], in the order of the weights' matrix."""
        if self.channels_first:
            x = x.swapaxes(-1, -2)
        if self.kernel == self.stride == (1, 1):
            return x.reshape(-1, self.groups, self.depth).swapaxes(0, 1)
        windows = self._spread_windows(x) if self.upsamples else self._windows(x)
        grouped = windows.reshape(*windows.shape[:3], self.groups, self.depth, *self.kernel)
        return grouped.transpose(3, 0, 1, 2, 5, 6, 4).reshape(self.groups, -1, self.width)

    def _windows(self, x: Array) -> Array:
        reach = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]
        if self.same_padding:
            sizes = zip(x.shape[1:3], reach, self.stride, strict=True)
            totals = [max((n - 1) // stride * stride + k - n, 0) for n, k, stride in sizes]
            x = np.pad(x, [(0, 0), *[(total // 2, total - total // 2) for total in totals], (0, 0)])
        windows = sliding_window_view(x, tuple(reach), axis=(1, 2))
        (down, across), (gap_down, gap_across) = self.stride, self.dilation
        return windows[:, ::down, ::across, :, ::gap_down, ::gap_across]

    def _spread_windows(self, x: Array) -> Array:
        batch, height, width, depth = x.shape
        spread = np.zeros((batch, height * self.stride[0], width * self.stride[1], depth), x.dtype)
        spread[:, :: self.stride[0], :: self.stride[1]] = x
        padding = []
        for size, stride in zip(self.kernel, self.stride, strict=True):
            overhang = max(size - stride, 0)
            cut = overhang // 2 if self.same_padding else 0
            padding.append((size - 1 - cut, cut if self.same_padding else overhang))
        padded = np.pad(spread, [(0, 0), *padding, (0, 0)])
        return sliding_window_view(padded, self.kernel, axis=(1, 2))[..., ::-1, ::-1]
