"""The columns of the page's tables. Each quantity has one heading and one format."""

from functools import cache, partial

from markupsafe import Markup

from .._core.messages import format_count
from .._summary.findings import format_failure
from .._summary.result import ResultSummary
from .._text.names import (
    format_change,
    format_perturbation,
    format_run,
    format_share,
    truncate_text,
)
from .._text.tables import Column
from .tables import ClusterLinks

_FAILURE_KEYS = ("failure_mode", "partner", "n_like_this", "n_runs", "n_recovered")


class ColumnSets:
    """The columns of each table of one result."""

    def __init__(self, summary: ResultSummary, links: ClusterLinks) -> None:
        self._result, self._format_name = summary.result, links.format_name
        self._format_action = partial(
            summary.boundaries.format_action, format_name=links.format_name
        )
        self._format_perturbation = cache(partial(format_perturbation, summary.result))
        self.format_change = cache(partial(format_change, summary.result))
        self._cluster = Column(summary.noun.capitalize(), "cluster", links.format_name)
        self._recovered = Column("Recovered in", "n_recovered n_runs", _format_runs)
        self._failure = Column(
            "Most frequent failure", " ".join(_FAILURE_KEYS), self._format_failure
        )

    def list_cluster_columns(self) -> list[Column]:
        return [
            self._cluster,
            Column("Reproducible", "reproducible borderline", _format_verdict),
            self._recovered._replace(format_cell=_format_runs_with_bar),
            self._failure,
            Column("Recovered in seed control", "control_recovery_rate n_controls", _format_rate),
            Column("Weakest boundary", "evidence"),
            Column("Advice", "cluster", self._format_action),
            Column("Cells", "size"),
        ]

    def list_outcome_columns(self) -> list[Column]:
        """Return the columns for one cluster under each perturbation."""
        return [
            Column("Runs with", "perturbation", self._format_perturbation_button),
            self._recovered,
            self._failure,
            Column("Its cells go to", "destinations", self._format_destinations),
            Column("It receives", "sources", self._format_sources),
            Column("Median Jaccard", "jaccard_median"),
            Column(
                "Recovered in control",
                "control_recovery_rate n_controls control",
                self._format_control,
            ),
        ]

    def list_perturbation_columns(self) -> list[Column]:
        return [
            Column("Perturbation", "perturbation", self._format_perturbation),
            Column("Runs", "n_runs"),
            Column("Median ARI", "ari_median"),
            Column("Lowest ARI", "ari_min"),
            Column("Median ARI of its control", "control_ari_median"),
            Column("Changed", "changed"),
            Column("Held fixed", "held_fixed"),
        ]

    def list_run_columns(self) -> list[Column]:
        return [
            Column("Run", "run", self._format_run),
            Column("Perturbation", "perturbation", self._format_perturbation),
            Column("Cells", "n_cells"),
            Column("Clusters", "n_clusters"),
            Column("ARI", "ari"),
            Column("Mean cell score", "ecs"),
            Column("Steadiness", "steadiness"),
            Column("Cohesiveness", "cohesiveness"),
        ]

    def _format_run(self, run: str) -> str:
        return truncate_text(format_run(self._result, run), 60)

    def _format_failure(self, *values: object) -> str:
        return format_failure(dict(zip(_FAILURE_KEYS, values, strict=True)), self._format_name)

    def _format_perturbation_button(self, name: str) -> str:
        result = self._result
        return Markup('<button type="button" data-moves="{}">{}</button>{}').format(
            result.perturbations.index(name),
            self.format_change(name),
            "" if name in result.counted_perturbations else " (not counted)",
        )

    def _format_control(self, rate: float, n_runs: int, control: str) -> str:
        """Mark a control other than the seed control, since its number of runs may differ."""
        ratio = _format_rate(rate, n_runs)
        return ratio if control == self._result.seed_control else f"{ratio}*"

    def _format_destinations(self, shares: dict[str, float]) -> str:
        return ", ".join(
            f"{self._format_name(name)}\u00a0({format_share(share)})"
            for name, share in shares.items()
        )

    def _format_sources(self, shares: dict[str, float]) -> str:
        return ", ".join(
            f"{format_share(share)}\u00a0of\u00a0{self._format_name(name)}"
            for name, share in shares.items()
        )


def _format_verdict(is_reproducible: bool, is_borderline: bool) -> str:
    verdict = "yes" if is_reproducible else Markup('<b class="failing">no</b>')
    return verdict + (" (borderline)" if is_borderline else "")


def _format_runs(count: int, total: int) -> str:
    return f"{count} of {format_count(total, 'run')}" if total else "no run"


def _format_runs_with_bar(count: int, total: int) -> str:
    bar = Markup('<span class="bar" style="--share:{:.0%}"></span>').format(count / (total or 1))
    return _format_runs(count, total) + bar


def _format_rate(rate: float, total: int) -> str:
    return _format_runs(round(rate * total), total)
