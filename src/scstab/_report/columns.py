"""The columns of the page's tables. Each quantity has one heading and one format."""

from functools import cache, partial
from heapq import nlargest
from operator import itemgetter

from markupsafe import Markup

from .._core.messages import format_count
from .._summary.result import ResultSummary
from .._text.columns import Column, format_ratio
from .._text.names import (
    format_group,
    format_outcome,
    format_perturbation,
    format_run,
    format_share,
    truncate_text,
)
from .links import ClusterLinks

_MAX_FLOWS, _MIN_FLOW_SHARE = 3, 0.01


class ColumnSets:
    """The columns of each table of one result."""

    def __init__(self, summary: ResultSummary, links: ClusterLinks) -> None:
        self._summary, self._result, self._format_name = summary, summary.result, links.format_name
        self.format_perturbation = cache(partial(format_perturbation, summary.result))
        self.format_run = cache(self._format_run)
        self._cluster = Column(summary.noun.capitalize(), "cluster", links.format_name)
        self._size = Column("Cells", "size")
        self._recovered = Column("Runs recovered", "n_recovered n_runs", format_ratio)
        self._reproducible = Column("Reproducible", "reproducible", _format_verdict)
        self._failure = Column(
            "Most frequent failure", "failure_mode partner n_like_this", self._format_failure
        )
        self._worst_perturbation = Column(
            "Worst perturbation",
            "worst_perturbation worst_n_recovered worst_n_runs",
            self._format_worst_perturbation,
        )

    def list_cluster_columns(self) -> list[Column]:
        return [
            self._cluster,
            self._size,
            self._reproducible,
            self._recovered._replace(format_cell=_format_ratio_with_bar),
            Column("Seed control", "control_recovery_rate n_controls", _format_rate_as_ratio),
            self._failure,
            self._worst_perturbation,
        ]

    def list_outcome_columns(self) -> list[Column]:
        """Return the columns for one cluster under each perturbation."""
        return [
            Column("Perturbation", "perturbation", self._format_perturbation_button),
            self._recovered,
            Column("Control", "control_recovery_rate n_controls control", self._format_control),
            Column("Median Jaccard", "jaccard_median"),
            self._failure,
            Column("Its cells go to", "destinations new_cluster_share", self._format_destinations),
            Column("It receives", "sources", self._format_sources),
        ]

    def list_group_columns(self) -> list[Column]:
        group = Column("Group", "clusters", lambda names: format_group(names, self._format_name))
        return [group, self._size, self._reproducible, self._recovered, self._worst_perturbation]

    def list_boundary_columns(self) -> list[Column]:
        return [
            self._cluster,
            Column("Adjacent to", "other", self._format_name),
            Column("Boundary", "verdict"),
            Column("Density ratio", "density_ratio"),
            Column("Connectivity", "connectivity"),
            Column("Share of runs that join them", "mixed", format_share),
        ]

    def list_perturbation_columns(self) -> list[Column]:
        return [
            Column("Perturbation", "perturbation", self.format_perturbation),
            Column("Runs", "n_runs"),
            Column("Median ARI", "ari_median"),
            Column("Lowest ARI", "ari_min"),
            Column("Median ARI of its control", "control_ari_median"),
            Column("Changed", "changed"),
            Column("Held fixed", "held_fixed"),
        ]

    def list_run_columns(self) -> list[Column]:
        return [
            Column("Run", "run", self.format_run),
            Column("Perturbation", "perturbation", self.format_perturbation),
            Column("Cells", "n_cells"),
            Column("Clusters", "n_clusters"),
            Column("ARI", "ari"),
            Column("Mean cell score", "ecs"),
            Column("Steadiness", "steadiness"),
            Column("Cohesiveness", "cohesiveness"),
        ]

    def _format_run(self, run: str) -> str:
        return truncate_text(format_run(self._result, run), 60)

    def _format_failure(self, failure_mode: str, partner: str, run_count: int) -> str:
        outcome = format_outcome(failure_mode, partner and self._format_name(partner))
        return f"{outcome} ({format_count(run_count, 'run').replace(' ', '\u00a0')})"

    def _format_worst_perturbation(self, name: str, n_recovered: int, n_runs: int) -> str:
        return f"{truncate_text(self.format_perturbation(name))} ({n_recovered}/{n_runs})"

    def _format_perturbation_button(self, name: str) -> str:
        result = self._result
        return Markup('<button type="button" data-moves="{}">{}</button>{}').format(
            result.perturbations.index(name),
            truncate_text(self.format_perturbation(name)),
            "" if name in result.counted_perturbations else " (not counted)",
        )

    def _format_control(self, rate: float, n_runs: int, control: str) -> str:
        """Mark a control other than the seed control, since its number of runs may differ."""
        ratio = _format_rate_as_ratio(rate, n_runs)
        return ratio if control == self._result.seed_control else f"{ratio}*"

    def _format_destinations(self, shares: dict[str, float], new_cluster_share: float) -> str:
        texts = {self._format_name(name): share for name, share in shares.items()}
        largest = select_largest_shares(texts | {"a new cluster": new_cluster_share}).items()
        return ", ".join(f"{text}\u00a0({format_share(share)})" for text, share in largest)

    def _format_sources(self, shares: dict[str, float]) -> str:
        return ", ".join(
            f"{format_share(share)}\u00a0of\u00a0{self._format_name(name)}"
            for name, share in shares.items()
        )


def select_largest_shares(shares: dict[str, float]) -> dict[str, float]:
    largest = nlargest(_MAX_FLOWS, shares.items(), key=itemgetter(1))
    return {name: share for name, share in largest if share >= _MIN_FLOW_SHARE}


def _format_verdict(is_reproducible: bool) -> str:
    return "yes" if is_reproducible else Markup('<b class="failing">no</b>')


def _format_ratio_with_bar(count: int, total: int) -> str:
    if not total:
        return "in no run"
    bar = Markup('<span class="bar" style="--share:{:.0%}"></span>').format(count / total)
    return format_ratio(count, total) + bar


def _format_rate_as_ratio(rate: float, total: int) -> str:
    return format_ratio(round(rate * total), total)
