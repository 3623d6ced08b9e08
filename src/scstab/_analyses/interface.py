"""What an analysis of a stability result receives, and what it provides to every output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from typing import Any, ClassVar, NamedTuple, Self

import pandas as pd
from anndata import AnnData

from .._core.staleness import Staleness
from .._results.recovery import Recovery, RecoveryThresholds
from .._results.result import Result
from .._text.names import NameFormatter, truncate_text
from .._text.tables import Column


@dataclass(frozen=True, eq=False)
class AnalysisContext:
    """An opened result with the caller's arguments. It loads each analysis at most once."""

    adata: AnnData
    result: Result
    thresholds: RecoveryThresholds = field(default_factory=RecoveryThresholds)
    sample: str | None = None
    qc: str | Iterable[str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that only one analysis reads, under its name."""
    _loaded: dict[type, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def noun(self) -> str:
        """What sentences call one of the scored groups of cells."""
        return self.result.noun

    @cached_property
    def recovery(self) -> Recovery:
        return Recovery(self.result, self.thresholds)

    def load_analysis[A: Analysis](self, analysis_type: type[A]) -> A | None:
        if analysis_type not in self._loaded:
            self._loaded[analysis_type] = analysis_type.load(self)
        return self._loaded[analysis_type]


class TableView(NamedTuple):
    """A table as the report shows it."""

    title: str
    rows: pd.DataFrame
    columns: Sequence[Column]
    note: str = ""


class ReportSection(NamedTuple):
    """What the report shows of an analysis, after its findings."""

    heading: str
    tables: Sequence[TableView]
    note: str = ""
    cluster_table: TableView | None = None
    """Each cluster's details show the rows with its name in ``cluster``."""


class Analysis(ABC):
    """One analysis of one result. Every output shows each subclass in ``ANALYSES`` that loads."""

    name: ClassVar[str]
    """Its key in ``uns[key]``, the id of its report section, and the stem of its CSV file."""
    stored_keys: ClassVar[Sequence[str]] = ()
    """The paths that it passes to ``save_analysis``. A change is a change of the stored format."""
    staleness = Staleness()
    matches_labels = True
    """Whether its clusters are those of the opened result, and not of another annotation."""

    @classmethod
    @abstractmethod
    def load(cls, context: AnalysisContext) -> Self | None:
        """Read or compute the analysis. Return ``None`` if it was neither stored nor requested."""

    @abstractmethod
    def build_table(self) -> pd.DataFrame:
        """Return the table that the command writes."""

    @abstractmethod
    def format_findings(self, format_name: NameFormatter) -> list[str]:
        """Return the items that it adds to the findings, usually one."""

    @abstractmethod
    def format_methods(self) -> str:
        """Return its sentences of the methods paragraph."""

    @abstractmethod
    def build_section(self, format_name: NameFormatter) -> ReportSection:
        """Return its part of the report. ``draw_analysis`` provides the figure."""

    def select_formatter(self, format_name: NameFormatter) -> NameFormatter:
        """Never link or abbreviate another annotation's label as the cluster of the same name."""
        return format_name if self.matches_labels else truncate_text

    def list_findings(self, format_name: NameFormatter) -> list[str]:
        """Return ``format_findings``, flagged if it is stale."""
        findings = self.format_findings(self.select_formatter(format_name))
        return list(map(self.staleness.flag_text, findings))


@singledispatch
def draw_analysis(analysis: Analysis, result: Result) -> Any:
    """Draw the figure of the report's section. ``pl`` registers each analysis that has one."""
    raise NotImplementedError(f"The analysis {analysis.name!r} has no figure.")


def has_figure(analysis: Analysis) -> bool:
    return type(analysis) in draw_analysis.registry
