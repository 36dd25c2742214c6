"""What a target asks of a model's inputs and outputs, beyond its operators."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ptq.analysis.sizes import MEASURES, sizing_inputs
from ptq.formats.metadata import ENTRY, class_names, descriptions
from ptq.graph import DType, Model, Tensor
from ptq.ops.table import holds_reals
from ptq.targets.target import Target

_COLOURS = (3, 4)
"""The channels of RGB and of RGBA."""


def lasting_problems(model: Model, target: Target, ranged: Collection[str] = ()) -> list[str]:
    """What the target refuses in the inputs and outputs, and no quantization would change.

    `ranged` names inputs that become uint8 with a stated range, and so need no normalization.
    """
    problems = [
        f"{tensor} is {tensor.dtype}, which {target.name} neither takes nor gives; export the "
        f"model with one of {', '.join(target.other_io)}"
        for tensor in _ports(model)
        if target.other_io and not holds_reals(tensor) and tensor.dtype not in target.other_io
    ]
    if target.fixed_shapes:
        problems += _free_sizes(model, target.name)
    if target.reads_metadata:
        problems += _unfed_image(model, target.name, ranged)
        if len(model.signatures) > 1:
            problems.append(f"{target.name} loads only models with one signature; export one")
    return problems


def interface_problems(model: Model, target: Target) -> Iterator[str]:
    """All that the target refuses in the inputs and outputs of a model as it is."""
    for tensor in _ports(model):
        if holds_reals(tensor) and tensor.dtype not in target.io:
            rule = f"{target.name} takes and gives only {', '.join(target.io)}"
            yield f"{tensor} is {tensor.dtype}; {rule}"
    yield from lasting_problems(model, target)
    if not target.reads_metadata:
        return
    image, described = image_input(model), descriptions(model)
    said = described[image].normalization if image in described else None
    if image and image.is_float and said and not said.is_uniform:
        yield f"{image} has the {said}; {target.name} applies only one mean and std to all channels"
    outputs = model.subgraphs[0].outputs
    if (integers := [t for t in outputs if t.form.is_quantized]) and not _are_decoded(model):
        yield f"{integers[0]} is {integers[0].dtype}; {target.name} reads such outputs as float32"


def float_ports(model: Model, target: Target) -> Iterator[tuple[Tensor, str]]:
    """The inputs and outputs that stay float32 on the target, each with the reason."""
    if not target.reads_metadata:
        return
    main, image = model.subgraphs[0], image_input(model)
    if image is None:
        for tensor in main.inputs + main.outputs:
            yield tensor, f"since {target.name} has integers only for models of one image"
    elif len(main.outputs) > 1:
        for tensor in main.outputs:
            yield tensor, f"since {target.name} reads landmarks and boxes as floats"


def image_input(model: Model) -> Tensor | None:
    """The model's only input, if its metadata or else its shape shows that it is an image."""
    inputs = model.subgraphs[0].inputs
    if len(inputs) != 1:
        return None
    [tensor] = inputs
    if (said := descriptions(model).get(tensor)) and said.is_image:
        return tensor
    return tensor if len(tensor.shape) == 4 and tensor.shape[3] in _COLOURS else None


def _ports(model: Model) -> list[Tensor]:
    graphs = [entry.subgraph for entry in model.entries]
    return list(dict.fromkeys(t for graph in graphs for t in graph.inputs + graph.outputs))


def _free_sizes(model: Model, name: str) -> Iterator[str]:
    """The inputs with a free size or, if there are none, the outputs that are sized at run time."""
    for graph in (entry.subgraph for entry in model.entries):
        free = [tensor for tensor in graph.inputs if -1 in tensor.open_shape]
        yield from (f"{tensor} has a free size; quantize for {name} to fix it" for tensor in free)
        for tensor in () if free else graph.outputs:
            op = tensor.producer
            is_computed = op and not all(each.is_constant for each in sizing_inputs(op))
            if is_computed or -1 in tensor.open_shape or (op and op.kind in MEASURES):
                yield (
                    f"the output {tensor} is allocated at run time, and {name} cannot read such "
                    "outputs; give it a constant size, or leave that step to the app"
                )


def _unfed_image(model: Model, name: str, ranged: Collection[str]) -> Iterator[str]:
    """Why a library that goes by the metadata could not feed the model's image."""
    if (image := image_input(model)) is None:
        return
    shape, said = image.shape, descriptions(model).get(image)
    if len(shape) != 4 or shape[0] != 1 or shape[3] not in _COLOURS:
        yield (
            f"the image {image} has the shape {list(shape)}; {name} feeds only "
            "[1, height, width, 3 or 4], so export the model with that"
        )
    elif -1 in image.open_shape[1:] and 1 in shape[1:3]:
        yield (
            f"{name} would shrink images to the {shape[1]}x{shape[2]} pixels that the file stores "
            f"for the free sizes of {image}; fix them with --shape"
        )
    elif not (said and said.normalization):
        is_ranged = any(key in ranged for key in (image.name, *model.entries[0].inputs))
        if image.dtype is not DType.UINT8 and not is_ranged:
            yield (
                f"{name} needs the mean and std of the image {image}, and the model has none in "
                f"{ENTRY}; add them with MediaPipe's metadata writer, or use `io: uint8` and give "
                "the input's values for black and white under `ranges`"
            )
    elif not {said.normalization.mean.size, said.normalization.std.size} <= {1, shape[3]}:
        yield f"the {said.normalization} in {ENTRY} do not fit {shape[3]} channels; correct them"


def _are_decoded(model: Model) -> bool:
    """Whether the task that reads the outputs dequantizes them. Those for landmarks do not."""
    outputs, described = model.subgraphs[0].outputs, descriptions(model)
    if not all(tensor.form.is_quantized for tensor in outputs):
        return False
    said = [(tensor, described[tensor]) for tensor in outputs if tensor in described]
    labelled = [t for t, each in said if t.shape[-1:] == (len(class_names(model, each)),)]
    return len(outputs) in (1, len(labelled)) or any(each.is_boxes for _, each in said)
