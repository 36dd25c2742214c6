"""A quantized model, ready to be saved."""

from __future__ import annotations

import io
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ptq.data import Data
from ptq.files import RECIPE_FILE, PathLike, atomic_output
from ptq.formats.container import Container
from ptq.graph import Array
from ptq.models import Draft
from ptq.recipe.loading import LoadedRecipe, built_in

if TYPE_CHECKING:
    from ptq.export.firmware.files import Exported
    from ptq.reports.tuning import Tuning
    from ptq.reports.validation import Validation


class Result:
    """A quantized model or bundle. `Quantizer.quantize` makes it."""

    def __init__(
        self,
        original: Container,
        draft: Draft,
        inputs: Iterable[PathLike | None],
        recipe: LoadedRecipe,
        tokenizer: PathLike | None = None,
    ) -> None:
        """`original` is the float file. No output may replace one of the `inputs`."""
        self._original, self._draft, self._inputs = original, draft, list(inputs)
        self._loaded, self._tokenizer = recipe, tokenizer
        self.report = report = draft.report
        """Sizes, precisions, fallbacks, warnings and error. Print it for a summary."""
        report.bytes_after = draft.file.size
        if not report.quantizes_anything:
            why = "" if report.repairs else "; `ptq plan` shows what each one gets"
            report.warnings.append(f"no operator was quantized{why}")
        elif report.bytes_after > report.bytes_before:
            report.warnings.append(
                "the result is larger than the model: few of its bytes are weights"
            )

    def save(self, path: PathLike) -> None:
        """Writes the model. The file appears whole or not at all, and never replaces an input."""
        with atomic_output(path, self._draft.file.kind, self._inputs) as file:
            self._draft.write(file)

    def save_recipe(self, path: PathLike) -> None:
        """Writes a recipe that gives the same bytes from the same inputs, without a repair."""
        with atomic_output(path, RECIPE_FILE, self._inputs) as file:
            is_checked = self._draft.needs_no_repair
            file.write(self._draft.recipe(folder=Path(path).parent, is_checked=is_checked).encode())

    def export(self, path: PathLike, *, name: str | None = None, strip: bool = False) -> Exported:
        """Writes C++, a stripped model or ONNX for the recipe's target, as `ptq export` does."""
        from ptq.export.formats import export_model

        target = self._target()
        return export_model(
            self.to_bytes(), path, name=name, strip=strip, target=target, inputs=self._inputs
        )

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        self._draft.write(file)
        return file.getvalue()

    def validate(
        self,
        data: Data,
        *,
        labels: PathLike | Array | None = None,
        layers: bool = False,
        backend: str | None = None,
        context: int | None = None,
        trust_data: bool = False,
    ) -> Validation:
        """Compares the result with the float model, as `ptq validate` does."""
        from ptq.validation.validate import validate

        paths = self._original.path, self._draft.path()
        state, target = self._loaded.state, self._target() if layers else None
        return validate(
            *paths,
            data,
            labels=labels,
            layers=layers,
            backend=backend,
            context=context,
            state=state,
            target=target,
            tokenizer=self._tokenizer,
            trust_data=trust_data,
        )

    def _target(self) -> PathLike:
        """The recipe's target: a built-in name, or a path that holds in any working directory."""
        target = self._loaded.target or "litert"
        return target if target in built_in("target") else self._loaded.cwd / target


class Tuned(Result):
    """What `Quantizer.tune` returns: a `Result`, with the models that were tried."""

    def __init__(
        self,
        original: Container,
        draft: Draft,
        inputs: Iterable[PathLike | None],
        recipe: LoadedRecipe,
        tuning: Tuning,
        tokenizer: PathLike | None = None,
    ) -> None:
        super().__init__(original, draft, inputs, recipe, tokenizer)
        self.tuning = tuning
        """The goal, what was reached, and every model that was tried. Print it for a summary."""

    def save_report(self, path: PathLike) -> None:
        """An HTML page that draws accuracy over size."""
        from ptq.reports.html import write_page

        name = self._original.path.name
        write_page("tuning.html", path, self._inputs, tuning=self.tuning, name=name)
