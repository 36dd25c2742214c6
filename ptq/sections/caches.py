"""LiteRT-LM hands caches on as raw bytes, so all who hold one must agree on its form."""

from ptq.errors import RecipeError
from ptq.formats.litertlm import Bundle
from ptq.graph import Model
from ptq.language.calls import executor_metadata

_FIELDS = "prefill_input_name", "prefill_output_name", "decode_input_name", "decode_output_name"


def check_caches(bundle: Bundle, original: Model, quantized: Model) -> None:
    """The graph shows neither the names that only the metadata pairs, nor other sections."""
    forms: dict[str, set[object]] = {}
    narrowed = set()
    for old, new in zip(original.entries, quantized.entries, strict=True):
        for before, after in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
            for name, tensor in after.items():
                forms.setdefault(name, set()).add(tensor.form)
                narrowed |= {name} if tensor.form != before[name].form else set()
    if not narrowed:
        return
    for buffer in executor_metadata(bundle).state_buffers:
        names = [getattr(buffer, field) for field in _FIELDS]
        if len({form for name in names for form in forms.get(name, ())}) > 1:
            raise RecipeError(
                f"kv_cache: the signatures have different names for the cache {names[0]!r}, "
                "so it would not get one scale; use float16, or remove the key"
            )
    for section in bundle.models:
        if section == bundle.main or bundle.has_outside_weights(section):
            continue
        for name in narrowed & {name for e in bundle.model(section).entries for name in e.inputs}:
            raise RecipeError(
                f"kv_cache: the section {section.name} reads the cache {name!r} too, "
                "and expects float32; remove the key"
            )
