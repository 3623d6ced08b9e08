"""Pipelines as JSON, which keeps the order of the stages and every value of a parameter."""

import json
from dataclasses import dataclass
from typing import Any

from .._core.recipe import Parameter, Parameters
from .._core.states import Source
from ._base import STAGE_TYPES, Stage
from ._cells import Cells
from ._pipeline import Pipeline


@dataclass(frozen=True, eq=False)
class UnavailableStage(Stage):
    """The record of a stage whose code is not loaded: a function, or an unregistered type."""

    name = "unavailable"

    code: str
    phrase: str
    noun: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, Any, str], ...]
    """The name, value and source of each row of ``get.recipe``."""

    @property
    def title(self) -> str:  # type: ignore[override]
        return self.noun

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stage) and other.format_code() == self.code

    def __hash__(self) -> int:
        return hash(self.code)

    def apply(self, cells: Cells) -> Cells:
        raise self.create_error()

    def create_error(self) -> ValueError:
        return ValueError(
            f"The pipeline has the stage {self.code}, whose code an AnnData cannot store. Pass the "
            "pipeline again as pipeline=."
        )

    def describe(self) -> str:
        return self.phrase

    def list_columns(self) -> list[str]:
        return list(self.columns)

    def list_recipe_rows(self) -> Parameters:
        return {name: Parameter(value, Source(source)) for name, value, source in self.rows}

    def format_code(self) -> str:
        return self.code


def encode_pipeline(pipeline: Pipeline) -> str:
    return json.dumps({name: _encode_stage(stage) for name, stage in pipeline.items()})


def decode_pipeline(text: str) -> Pipeline:
    return Pipeline(**{name: _decode_stage(record) for name, record in json.loads(text).items()})


def _encode_stage(stage: Stage) -> dict[str, Any]:
    """Include what the tables and sentences need, for a reader that lacks the stage's type."""
    record: dict[str, Any] = {
        "code": stage.format_code(),
        "phrase": stage.describe(),
        "noun": stage.title,
        "columns": stage.list_columns(),
        "rows": [(name, *row) for name, row in stage.list_recipe_rows().items()],
    }
    if STAGE_TYPES.get(type_name := type(stage).__name__) is type(stage):
        record |= {"type": type_name, "parameters": stage.parameters, "sources": stage.sources}
    return record


def _decode_stage(record: dict[str, Any]) -> Stage:
    if (stage_type := STAGE_TYPES.get(record.get("type", ""))) is None:
        fields = ("code", "phrase", "noun", "columns", "rows")
        return UnavailableStage(*(record[name] for name in fields))
    sources = {name: Source(source) for name, source in record["sources"].items()}
    return stage_type(**record["parameters"], sources=sources)
