"""Divides a recipe among the models of a file, and checks that they agree on the KV caches."""

from __future__ import annotations

from collections.abc import Mapping

from ptq.analysis.roles import position_lookups
from ptq.errors import RecipeError, suggestion
from ptq.formats.container import Container, Section
from ptq.formats.litertlm import Bundle, short_name
from ptq.formats.task import Task
from ptq.graph import Model
from ptq.language.calls import executor_metadata
from ptq.planning.job import Job
from ptq.recipe.loading import LoadedRecipe
from ptq.recipe.matching import Settings, can_match
from ptq.recipe.schema import Rule, Select, WeightSettings

_NEED_NO_DATA = ("dtype", "granularity", "range")
_CACHE_NAMES = (
    "prefill_input_name",
    "prefill_output_name",
    "decode_input_name",
    "decode_output_name",
)


def section_jobs(
    recipe: LoadedRecipe, models: Mapping[Section, Model], file: Container
) -> dict[Section, Job]:
    """A job for each model. `ranges`, `state` and `kv_cache` apply only to the first."""
    problems, warnings = list(recipe.problems), list(recipe.warnings)
    wrong = {recipe.io.inputs, recipe.io.outputs} - {None, "float32"}
    is_task = isinstance(file, Task)
    if wrong and is_task:
        problems.append(f"io: MediaPipe feeds these models float32, not {wrong.pop()}; remove it")
    elif wrong and file.is_archive:
        problems.append(
            f"io: LiteRT-LM feeds a bundle float32, not {wrong.pop()}; remove it, "
            "and use `kv_cache` for narrow caches"
        )
    names = [section.name for section in models]
    rules: dict[Section, list[tuple[str, Rule]]] = {section: [] for section in models}
    for rule, label in zip(recipe.rules, recipe.rule_labels, strict=True):
        named = [short_name(name) for name in (rule.select and rule.select.section) or ()]
        for name in (name for name in named if name not in names):
            absence = f"no float model is named {name!r}; {suggestion(name, names)}"
            if rule.must_match:
                problems.append(f"{label}.select.section: {absence}")
            else:
                warnings.append(f"the recipe for a section is not used, since {absence}")
        given = rule.select.given() if rule.select else {}
        given.pop("section", None)
        select = rule.select and Select.model_construct(**given)
        for section in _covered(select or Select(), named, models, is_task):
            rules[section].append((label, rule.model_copy(update={"select": select})))
    shared = {"problems": tuple(problems), "is_for_a_chain": is_task and len(file.models) > 1}
    jobs: dict[Section, Job] = {}
    for section, model in models.items():
        own: dict[str, object] = {"ranges": {}, "state": {}, "kv_cache": "float32"} if jobs else {}
        own["warnings"] = () if jobs else tuple(warnings)
        own["rule_labels"] = tuple(label for label, _ in rules[section])
        own["rules"] = tuple(rule for _, rule in rules[section])
        built_in = recipe.rule_labels[: recipe.built_in_rules]
        own["built_in_rules"] = sum(label in built_in for label, _ in rules[section])
        jobs[section] = _job(recipe.model_copy(update=shared | own), model)
    return jobs


def _job(recipe: LoadedRecipe, model: Model) -> Job:
    job = Job.checked(recipe, model)
    # Rounded angles would blur the order of all tokens, to save a small table.
    exact = [op for op in position_lookups(model) if not job.settings[op].is_pinned]
    job.settings.update(dict.fromkeys(exact, Settings()))
    return job


def _covered(
    select: Select, named: list[str], models: Mapping[Section, Model], are_peers: bool
) -> list[Section]:
    """The sections that a rule applies to. If none, the first candidate, to report the error."""
    sections = [section for section in models if not named or section.name in named]
    if not named and (select.index or (select.layer and not are_peers)):
        return sections[:1]  # Each model numbers its operators anew.
    return [section for section in sections if can_match(select, models[section])] or sections[:1]


def without_data(job: Job, model: Model, name: str) -> Job:
    """The nearest job that needs no samples, for the model of the section `name`."""
    if job.recipe.strict:
        raise RecipeError(
            f"the recipe is strict and needs data, but the section {name} is not calibrated; "
            "give it rules of its own with `select: {section: ...}`, or drop `strict`"
        )
    rules, names_mode = [], False
    for rule in job.recipe.rules:
        keys = {key: value for key, value in rule.given().items() if key in ("select", "mode")}
        if rule.mode == "static" or (rule.activations and not (rule.mode or names_mode)):
            keys["mode"] = "dynamic"
        if rule.weights:
            kept = {key: v for key, v in rule.weights.given().items() if key in _NEED_NO_DATA}
            keys["weights"] = WeightSettings.model_construct(**kept)
        rules.append(type(rule).model_construct(**keys))
        names_mode |= rule.mode is not None and rule.select is None
    # Without `files` it is not the built-in recipe of its name, which a repair would extend.
    plain = {"rules": tuple(rules), "prepare": (), "files": (), "data": None}
    return _job(job.recipe.model_copy(update=plain), model)


def check_caches(bundle: Bundle, original: Model, quantized: Model) -> None:
    """Raises RecipeError unless all signatures and sections give each KV cache the same form.

    LiteRT-LM hands caches on as raw bytes, between tensors that only its metadata may pair.
    """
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
        names = [getattr(buffer, field) for field in _CACHE_NAMES]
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
