"""Finds the settings with which litert-quantizer does best at the work of one of ptq's recipes."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from processes import rival_apply

from ptq import Quantizer
from ptq.formats import read_model

_DENSE = "FULLY_CONNECTED"
_GROWTH = 1.1
"""How much larger than with the first settings a result may be."""
_LEAST_GAIN = 0.05
"""In dB. A smaller one is chance, and the simpler settings stay."""
_WIDE = 8192
"""GPTQ squares a layer's outputs too, which takes 10 GB for those of a vocabulary."""


class Settings(NamedTuple):
    weights: str = "min/max"
    dense: str | None = None
    """An algorithm that only FULLY_CONNECTED has."""
    asymmetric: bool = False
    extremes: bool = False
    """Activations get their whole range, and not the moving average of each sample's."""
    uniform: bool = False
    """No operator is spared that ptq's recipe keeps in float, or in int8 among int4."""

    def __str__(self) -> str:
        parts = [self.weights, self.dense and f"dense {self.dense}"]
        parts += [key for key in ("asymmetric", "extremes", "uniform") if getattr(self, key)]
        return ", ".join(filter(None, parts))


def best_settings(
    python: str, recipe: str, model: Path, data: Path, output: Path, merit: Callable[[Path], float]
) -> Settings | None:
    """Varies one setting at a time, keeps what raises `merit`, and leaves the best in `output`.

    Statistics are kept in the folder of `output`, which must serve one model only.
    """
    spared, operators = _spared(model, recipe), read_model(model).operators
    wide = [op.name for op in operators if op.kind == _DENSE and op.outputs[0].shape[-1] > _WIDE]
    has_table = any(op.kind == "EMBEDDING_LOOKUP" for op in operators)
    trial, file = output.with_name("trial.tflite"), output.with_name("settings.json")
    best, best_merit, most_bytes = None, -float("inf"), float("inf")
    for change in _changes(recipe, any(spared.values()), has_table):
        settings = (best or Settings())._replace(**change)
        names = {key: [] if settings.uniform else found for key, found in spared.items()}
        file.write_text(json.dumps(settings._asdict() | names | {"wide": wide}))
        command = [*rival_apply(python, recipe, model, trial, data), file]
        trial.unlink(missing_ok=True)
        try:
            subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
            figure, size = merit(trial), trial.stat().st_size
        except subprocess.CalledProcessError as error:
            outcome = "".join(error.stderr.splitlines()[-1:]) or str(error)
        except RuntimeError as error:  # LiteRT refuses the result.
            outcome = str(error)
        else:
            outcome = f"{figure:.2f} dB, {size:,} bytes"
            most_bytes = most_bytes if best else _GROWTH * size
            if figure > best_merit + _LEAST_GAIN and size <= most_bytes:
                best, best_merit = settings, figure
                trial.replace(output)
        print(f"{recipe} with {settings}: {outcome[:200]}", file=sys.stderr, flush=True)
    return best


def _changes(recipe: str, spares: bool, has_table: bool) -> list[dict[str, object]]:
    """Leaves out what costs minutes and does not gain; docs/measurements.md has the reasons."""
    is_static, is_int4 = "static" in recipe or "16x8" in recipe, "int4" in recipe
    changes: list[dict[str, object]] = [
        {"extremes": is_static},
        *[{"extremes": False}] * ("static" in recipe),
        *[{"uniform": True}] * spares,
        {"weights": "OCTAV"},
        *[{"weights": "MSE"}] * is_int4,
        *[{"weights": "min/max", "asymmetric": True}] * ("weight-only" in recipe),
    ]
    if has_table and not is_static:
        changes += [{"weights": "Hadamard"}, {"dense": "Hadamard"}, {"dense": "OSCAR"}]
        changes += [{"dense": "GPTQ"}] * is_int4
    return changes


def _spared(model: Path, recipe: str) -> dict[str, list[str]]:
    """The operators to which a static recipe of ptq gives more bits than its name says."""
    operators = Quantizer(model).plan(recipe).operators
    if not any(op.got.startswith("static") for op in operators):
        return {"float": [], "int8": []}
    return {
        "float": [op.name for op in operators if op.got == "float"],
        "int8": [op.name for op in operators if "int4" in recipe and "int8 weights" in op.got],
    }
