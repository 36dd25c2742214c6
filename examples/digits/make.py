"""Draws digits, trains a small CNN on them with numpy, and writes the files of this example."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

from ptq.formats import save_model
from ptq.graph import Array, Model, Operator, Options, Signature, Subgraph, Tensor

SIDE, BATCH, STEPS = 16, 64, 1000
STROKES = [  # The path of the pen for each digit, as points "xy" on a grid from 0 to 8.
    "40 22 26 48 66 62 40",
    "32 50 58",
    "22 40 61 63 28 68",
    "21 50 62 44 66 58 27",
    "58 50 15 75",
    "60 20 24 53 66 48 27",
    "60 32 26 48 66 54 25",
    "20 70 38",
    "44 22 40 62 26 48 66 44",
    "63 34 22 40 62 56 38",
]
rng = np.random.default_rng(0)

Backward = Callable[[Array], Array]
"""From the gradient of a layer's output to that of its input."""


def draw(digit: int) -> Array:
    """The digit in an unsteady hand, slanted, shifted and noisy, as pixels from 0 to 255."""
    points = np.array([divmod(int(xy), 10) for xy in STROKES[digit].split()]) - 4.0
    points += rng.normal(0, 0.55, points.shape)
    points = points @ (np.eye(2) + rng.normal(0, 0.16, (2, 2))) + rng.normal(0, 0.5, 2)
    canvas = Image.new("L", (4 * SIDE, 4 * SIDE))
    path = ((points / 12 + 0.5) * canvas.width).ravel().tolist()
    ImageDraw.Draw(canvas).line(path, int(rng.integers(120, 256)), int(rng.integers(3, 9)), "curve")
    pixels: Array = np.asarray(canvas.reduce(4)) + rng.normal(0, 24, (SIDE, SIDE))
    return pixels.clip(0, 255).astype(np.uint8)[..., None]


def digits(count: int) -> tuple[Array, Array]:
    labels = rng.integers(0, 10, count)
    return np.stack([draw(label) for label in labels]), labels


def windows(x: Array) -> Array:
    """The 3x3 neighbourhood of each pixel: [batch, height, width, 3, 3, channels]."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.moveaxis(sliding_window_view(padded, (3, 3), axis=(1, 2)), 3, 5)


class Layer:
    """Weights, in the layout of the .tflite format, and a bias. Both learn by Adam."""

    def __init__(self, *shape: int, is_depthwise: bool = False) -> None:
        fan_in = 9 if is_depthwise else np.prod(shape[1:])
        self.weights = rng.normal(0, np.sqrt(2 / fan_in), shape).astype(np.float32)
        self.bias = np.zeros(shape[-1 if is_depthwise else 0], np.float32)
        self.moments = [np.zeros((2, *p.shape), np.float32) for p in (self.weights, self.bias)]

    def learn(self, rate: float, weight_gradient: Array, dy: Array) -> None:
        gradients = weight_gradient, dy.reshape(-1, self.bias.size).sum(0)
        for values, gradient, (mean, square) in zip(
            (self.weights, self.bias), gradients, self.moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            values -= rate * mean / (np.sqrt(square) + 1e-8)

    def dense(self, x: Array, rate: float) -> tuple[Array, Backward]:
        """A fully connected layer, which is also a 1x1 convolution."""
        matrix = self.weights.reshape(self.bias.size, -1).copy()
        rows = x.reshape(-1, matrix.shape[1])

        def backward(dy: Array) -> Array:
            dy = dy.reshape(len(rows), -1)
            self.learn(rate, (dy.T @ rows).reshape(self.weights.shape), dy)
            return np.reshape(dy @ matrix, x.shape)

        return (rows @ matrix.T + self.bias).reshape(*x.shape[:-1], -1), backward

    def conv(self, x: Array, rate: float) -> tuple[Array, Backward]:
        y, to_windows = self.dense(windows(x).reshape(*x.shape[:3], -1), rate)
        return y, lambda dy: summed_windows(to_windows(dy).reshape(*x.shape[:3], 3, 3, -1))

    def depthwise(self, x: Array, rate: float) -> tuple[Array, Backward]:
        def backward(dy: Array) -> Array:
            dx = np.einsum("nhwijc,ijc->nhwc", windows(dy), self.weights[0, ::-1, ::-1])
            self.learn(rate, np.einsum("nhwijc,nhwc->ijc", windows(x), dy)[None], dy)
            return np.asarray(dx)

        return np.einsum("nhwijc,ijc->nhwc", windows(x), self.weights[0]) + self.bias, backward


def summed_windows(gradient: Array) -> Array:
    """The backward pass of `windows`."""
    batch, height, width, _, _, channels = gradient.shape
    padded = np.zeros((batch, height + 2, width + 2, channels), np.float32)
    for i, j in np.ndindex(3, 3):
        padded[:, i : i + height, j : j + width] += gradient[:, :, :, i, j]
    return padded[:, 1:-1, 1:-1]


def pool(x: Array) -> Array:
    return np.asarray(sum(x[:, i::2, j::2] for i, j in np.ndindex(2, 2)) / 4)


def unpool(dy: Array) -> Array:
    return dy.repeat(2, 1).repeat(2, 2) / 4


stem, spatial = Layer(32, 3, 3, 1), Layer(1, 3, 3, 32, is_depthwise=True)
mix, wide, head = Layer(32, 1, 1, 32), Layer(48, 3, 3, 32), Layer(10, 4 * 4 * 48)


def train_step(images: Array, labels: Array, rate: float) -> None:
    a, stem_back = stem.conv(images / np.float32(255), rate)
    skip = pool(a.clip(0))
    b, spatial_back = spatial.depthwise(skip, rate)
    c, mix_back = mix.dense(b.clip(0), rate)
    d, wide_back = wide.conv((skip + c).clip(0), rate)
    features = pool(d.clip(0))
    logits, head_back = head.dense(features.reshape(len(images), -1), rate)

    # The gradient of the cross-entropy, and then the same layers in reverse.
    odds = np.exp(logits - logits.max(1, keepdims=True))
    error = odds / odds.sum(1, keepdims=True) - np.eye(10, dtype=np.float32)[labels]
    d_sum = wide_back(unpool(head_back(error).reshape(features.shape)) * (d > 0)) * (skip + c > 0)
    stem_back(unpool(d_sum + spatial_back(mix_back(d_sum) * (b > 0))) * (a > 0))


def trained_model() -> Model:
    operators: list[Operator] = []

    def add(
        kind: str, name: str, inputs: list[Tensor], options: Options | None, *shape: int
    ) -> Tensor:
        operators.append(Operator(kind, [*inputs], [Tensor(name, (1, *shape))], options))
        return operators[-1].outputs[0]

    def weighted(kind: str, name: str, x: Tensor, layer: Layer, options: Options) -> Tensor:
        weights = layer.weights / 255 if layer is stem else layer.weights  # It takes raw pixels.
        constants = (
            Tensor.constant(f"{name}/weights", weights),
            Tensor.constant(f"{name}/bias", layer.bias),
        )
        return add(kind, name, [x, *constants], options, *x.shape[1:-1], layer.bias.size)

    def pooled(x: Tensor) -> Tensor:
        options = Options("Pool2DOptions", stride_h=2, stride_w=2, filter_height=2, filter_width=2)
        side = x.shape[1] // 2
        return add("AVERAGE_POOL_2D", f"{x.name}/pool", [x], options, side, side, x.shape[3])

    relu = {"fused_activation_function": "RELU"}
    conv = Options("Conv2DOptions", stride_h=1, stride_w=1)
    depthwise = Options("DepthwiseConv2DOptions", stride_h=1, stride_w=1, depth_multiplier=1)
    image = Tensor("image", (1, SIDE, SIDE, 1))
    skip = pooled(weighted("CONV_2D", "stem", image, stem, conv.replace(**relu)))
    x = weighted("DEPTHWISE_CONV_2D", "block/spatial", skip, spatial, depthwise.replace(**relu))
    x = weighted("CONV_2D", "block/mix", x, mix, conv)
    x = add("ADD", "block/add", [skip, x], Options("AddOptions", **relu), *x.shape[1:])
    x = pooled(weighted("CONV_2D", "wide", x, wide, conv.replace(**relu)))
    flat = Tensor.constant("features/shape", np.array([1, x.size], np.int32))
    x = add("RESHAPE", "features", [x, flat], None, x.size)
    x = weighted("FULLY_CONNECTED", "logits", x, head, Options("FullyConnectedOptions"))
    x = add("SOFTMAX", "probabilities", [x], Options("SoftmaxOptions", beta=1.0), 10)
    graph = Subgraph("main", [image], [x], operators)
    signature = Signature("serving_default", graph, {image.name: image}, {x.name: x})
    return Model([graph], [signature], "A classifier of generated digits")


def main() -> None:
    folder = Path(__file__).parent
    test_images, test_labels = digits(1000)
    np.savez_compressed(folder / "test.npz", image=test_images)
    np.save(folder / "labels.npy", test_labels.astype(np.uint8))
    np.savez_compressed(folder / "calibration.npz", image=digits(200)[0])
    for step in range(STEPS):
        train_step(*digits(BATCH), rate=0.004 * (1 - step / STEPS))
    save_model(trained_model(), folder / "model.tflite")


if __name__ == "__main__":
    main()
