"""Where a continued run starts: another run, or a Hugging Face folder."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ValidationInfo, model_validator

from cs_scaling.config.base import Config, Count, Text, Whole, anchor
from cs_scaling.config.families import has_their_keys
from cs_scaling.io.files import is_file, is_url, typed_path

RUN_ID = re.compile("r[0-9a-f]{15}")


def _id_or_folder(run: str, info: ValidationInfo) -> str:
    return run if RUN_ID.fullmatch(run) else anchor(run, info)


class InitFrom(Config):
    """The weights that a run starts from. Its length and schedule are its own, and begin at step 0."""

    run: Annotated[Text, AfterValidator(_id_or_folder)]
    """A run's id in this store, a run's folder, or a Hugging Face model's folder."""
    step: Count | None = None
    """A checkpoint that was kept of it, in place of its final weights."""
    optimizer: Literal["keep", "fresh"] | None = None
    """Whether the optimizer's moments carry over. By default they do from a checkpoint; final weights have none."""
    data_position: Literal["keep", "fresh"] = "keep"
    """Whether the data goes on from where that run was, or from the start of the order."""
    skip_tokens: Whole = 0
    """How much further on it goes, as past the batches that caused a spike."""

    @model_validator(mode="after")
    def _has_moments_to_keep(self) -> Self:
        if self.optimizer == "keep" and self.step is None:
            raise ValueError(
                "final weights come without moments; give the step of a checkpoint in execution.keep.steps"
            )
        return self

    @property
    def keeps_optimizer(self) -> bool:
        return self.step is not None and self.optimizer != "fresh"

    @property
    def pretrained(self) -> Path | None:
        """The folder, if it is a Hugging Face model's."""
        is_local = not (RUN_ID.fullmatch(self.run) or is_url(self.run))
        return folder if is_local and is_file((folder := typed_path(self.run)) / "config.json") else None


def run_alone(value: object) -> object:
    return {"run": value} if isinstance(value, str | Path) else value


def with_pretrained_parts(run: Mapping[str, Any], context: Any) -> dict[str, Any]:
    """A run that starts from a Hugging Face folder has that folder's model and tokenizer, unless it gives its own."""
    try:
        folder = InitFrom.model_validate(run_alone(run["init_from"]), context=context).pretrained
    except (KeyError, ValueError):  # the field's own check names any fault
        folder = None
    parts, model, data = dict(run), run.get("model", {}), run.get("data", {})
    if folder and isinstance(model, Mapping) and not (has_their_keys(model) or "hidden_size" in model):
        parts["model"] = {"config": str(folder.absolute()), **model}
    if folder and isinstance(data, Mapping) and data.get("kind") != "tokens" and is_file(folder / "tokenizer.json"):
        parts["data"] = {"tokenizer": str(folder.absolute()), **data}
    return parts
