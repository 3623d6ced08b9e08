"""A stored search: its tables, and its answer in words."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.labels import Labels
from .._core.messages import format_count, join_words
from .._core.staleness import Staleness
from .._core.states import GraphMethod
from ..metrics._contingency import ContingencyTable
from ..stages._graphs import SCANPY_GRAPH_METHODS
from .sweep import MIN_SHARE, Rejection

_MAX_NAMED_CLUSTERS = 5
_MIN_GAIN = 0.1
"""In the reproducible share or the AMI with the batches. Less is no reason to change a setting."""


class UserClustering(NamedTuple):
    """The clustering with which a search compares its settings."""

    column: str
    resolution: float
    label_column: str
    """The labels that the user scored: ``column``, or an annotation made from it."""


@dataclass(frozen=True, eq=False)
class SearchSummary(ABC):
    key: str
    table: pd.DataFrame
    """One row per setting. ``present`` marks the user's."""
    settings: Mapping[str, Any]
    """The parameters of the call."""
    staleness: Staleness

    @abstractmethod
    def list_findings(self) -> list[str]:
        """Return sentences without their full stops. The first is the verdict."""

    @abstractmethod
    def format_advice(self) -> str:
        """Return what to do next, or nothing."""

    @property
    def findings(self) -> str:
        """The result for a paper, with a flag if the search is stale."""
        verdict, *details = self.list_findings()
        flag = f" ({self.staleness.short_message})" if self.staleness else ""
        return ". ".join([f"{self.qualifier}, {verdict}{flag}", *details]) + "."

    @property
    def qualifier(self) -> str:
        """What the subsamples reran, which every verdict states."""
        if not self.settings.get("rerun_stages"):
            return "On fixed coordinates"
        return f"With {'part of ' if self.settings['fixed_reason'] else ''}the preprocessing rerun"

    @property
    def answer(self) -> str:
        """The findings, and advice unless the search is stale."""
        return f"{self.findings} {'' if self.staleness else self.format_advice()}".strip()

    @property
    def present_rows(self) -> pd.DataFrame:
        return self.table[self.table["present"]]

    def _describe_subsamples(self) -> str:
        stages, reason = self.settings.get("rerun_stages"), self.settings.get("fixed_reason")
        preprocessing = (
            f"each with a rerun of {stages}" if stages else "with the coordinates held fixed"
        )
        if reason:
            preprocessing += f" ({'the rest was fixed, ' if stages else ''}because {reason})"
        return (
            f"{format_count(self.settings['n_runs'], 'subsample')} of "
            f"{100 * self.settings['fraction']:.4g}% of the cells, {preprocessing}"
        )


def _format_share(share: float) -> str:
    """Round down, so that a share below a threshold never reads as reaching it."""
    return f"{math.floor(round(100 * share, 6))}%"


@dataclass(frozen=True, eq=False)
class SweepSummary(SearchSummary):
    """Its ``table`` is indexed by resolution, coarsest first."""

    clusters: pd.DataFrame
    """By resolution and cluster."""
    branches: pd.DataFrame
    finest_passing: float
    """NaN for none."""
    rule: str
    user_clustering: UserClustering | None
    named_by: str
    """The column whose labels name the clusters, if any."""
    labels: Labels | None
    """Those labels."""
    partitions: Mapping[float, Labels]
    """By resolution. Empty if they have been removed."""

    def find_majority_labels(self, labels: Labels) -> pd.Categorical:
        """Return the majority label of each of ``clusters``, among the cells present."""
        categorical, codes = labels.to_categorical(), []
        for resolution, partition in self.partitions.items():
            majority = ContingencyTable(categorical.codes, partition.codes).find_majority_rows()
            columns = pd.Index(partition.names).get_indexer(self.clusters.loc[resolution].index)
            codes += list(np.append(majority, -1)[columns])
        return pd.Categorical.from_codes(codes, categorical.categories).remove_unused_categories()

    @property
    def scope(self) -> str:
        """``" inside cluster 3 of leiden"``, or nothing for a sweep of all cells."""
        if "restrict_to" not in self.settings:
            return ""
        names = list(map(str, np.atleast_1d(self.settings["restrict_to_categories"])))
        noun = "cluster" if len(names) == 1 else "clusters"
        return f" inside {noun} {join_words(names)} of {self.settings['restrict_to']}"

    @property
    def candidates(self) -> list[float]:
        """The resolutions that pass, ascending."""
        return self.table.index[self.table["passes"]].tolist()

    def list_findings(self) -> list[str]:
        candidates = self._describe_candidates()
        if self.user_clustering is None or self.scope:
            return [candidates]
        column = self.user_clustering.column
        if self.present_rows.empty:
            return [candidates, f"The clustering {column!r} is not among the sweep's partitions"]
        resolution, row = next(self.present_rows.iterrows())
        outcome = "passes" if row["passes"] else f"does not pass ({row['reason']})"
        cluster_count = format_count(row["n_clusters"], "cluster")
        verdict = f"{column!r} (resolution {resolution:.4g}, {cluster_count}) {outcome}"
        if failing := self._format_failing_clusters(resolution):
            verdict += (
                f": {_format_share(row['share_reproducible'])} of its cells are in reproducible "
                f"clusters, which excludes {failing}"
            )
        return [verdict, candidates[0].upper() + candidates[1:]]

    def format_advice(self) -> str:
        if not self.candidates:
            if self._is_unseparated():
                return "Do not present these clusters as discrete populations."
            return "Try other numbers of PCs and neighbours with tl.grid_search."
        finest = self._format_resolution(self.finest_passing)
        if self.present_rows.empty:
            return f"Start from resolution {finest}, and check its clusters' markers."
        resolution, row = next(self.present_rows.iterrows())
        counts = self.table["n_clusters"][self.candidates]
        failing = self._format_failing_clusters(resolution)
        if row["passes"]:
            advice = f"Keep it and report {failing} as not reproducible" if failing else "Keep it"
            if counts[self.finest_passing] > row["n_clusters"]:
                advice += f", or use resolution {finest} for finer clusters"
            return f"{advice}."
        distances = [
            (abs(count - row["n_clusters"]), abs(value - resolution))
            for value, count in counts.items()
        ]
        nearest = self._format_resolution(self.candidates[distances.index(min(distances))])
        advice = f"Use resolution {nearest}, the nearest that passes"
        if failing:
            advice += f", or keep yours and report {failing} as not reproducible"
        return f"{advice}."

    def _format_resolution(self, resolution: float) -> str:
        return f"{resolution:.4g} ({self.table['n_clusters'][resolution]} clusters)"

    def _format_failing_clusters(self, resolution: float) -> str:
        clusters = self.clusters.loc[resolution].sort_values("size", ascending=False, kind="stable")
        names = list(clusters["name"][~clusters["reproducible"].to_numpy(bool, na_value=True)])
        if len(names) > _MAX_NAMED_CLUSTERS:
            names[_MAX_NAMED_CLUSTERS - 1 :] = [f"{len(names) - _MAX_NAMED_CLUSTERS + 1} more"]
        return f"cluster{'s' * (len(names) > 1)} {join_words(names)}" if names else ""

    def _is_unseparated(self) -> bool:
        reasons = set(self.table["reason"]) - {Rejection.ONE_CLUSTER, Rejection.NOT_REPRODUCIBLE}
        return reasons == {Rejection.NOT_SEPARATED}

    def _describe_candidates(self) -> str:
        if not self.candidates:
            reason = ": where the clusters are reproducible, no density minimum separates them"
            return f"no resolution of the sweep passes{self.scope}{reason * self._is_unseparated()}"
        finest = self._format_resolution(self.finest_passing)
        if len(self.candidates) == 1:
            return f"only resolution {finest} passes{self.scope}"
        return (
            f"{len(self.candidates)} of {len(self.table)} resolutions pass{self.scope}, of which "
            f"the finest is {finest}"
        )

    @property
    def methods(self) -> str:
        """One sentence for a methods paragraph, which ``rule`` follows."""
        grid, settings = self.table.index, self.settings
        span = f"{format_count(len(grid), 'resolution')} from {grid[0]:.4g} to {grid[-1]:.4g}"
        subject = f"Clusterings at {span}"
        if len(grid) == 1:
            subject = f"The clusters at resolution {grid[0]:.4g}"
        if not settings.get("user_partitions"):
            subject += f" (Leiden, {settings['n_neighbors']} neighbours in {settings['use_rep']})"
        if column := settings.get("user_clustering"):
            subject += f", including {column!r} itself,"
        return f"{subject}{self.scope} were scored on {self._describe_subsamples()}."


@dataclass(frozen=True, eq=False)
class GridSearchSummary(SearchSummary):
    """Its ``settings`` have a ``row`` and a ``column`` if a partition was written."""

    @property
    def selected(self) -> pd.DataFrame:
        """The best row for each number of clusters, by ascending number."""
        return self.table[self.table["selected"]].sort_values("n_clusters")

    def list_findings(self) -> list[str]:
        counts = self.table["n_clusters"]
        span = str(counts.min()) if counts.nunique() == 1 else f"{counts.min()} to {counts.max()}"
        sentences = [f"{format_count(len(counts), 'setting')} gave {span} clusters"]
        if "row" in self.settings:
            column, row = self.settings["column"], self.settings["row"]
            cluster_count = format_count(counts[row], "cluster")
            sentences.append(f"{column!r} has {cluster_count}, from {self._describe_row(row)}")
        if (rows := self._find_compared_rows()) is not None:
            present, best = rows
            subject = "setting" if not self.settings["searched_resolutions"] else "PCs and k"
            comparison = f"the one selected for that number is {self._describe_row(best)}"
            if best == present:
                comparison = "it is the one selected for that number"
            verdict = (
                f"your {subject} gave {format_count(counts[present], 'cluster')} in "
                f"{self._describe_row(present)}; {comparison}"
            )
            sentences = [verdict, f"In all, {sentences[0]}", *sentences[1:]]
        caveat = (
            "Settings are ranked only within a number of clusters: stability does not tell how "
            "many cell types there are"
        )
        return [*sentences, caveat]

    def format_advice(self) -> str:
        if self.table["use_rep"].nunique() > 1 and "batch" not in self.settings:
            return "To compare integrations, pass batch=: batch effects are stable too."
        if (rows := self._find_compared_rows()) is None:
            choice = "Choose a number of clusters, and pass its selected row to tl.grid_search."
            return "" if "row" in self.settings else choice
        present, best = (self.table.loc[row] for row in rows)
        if present.get("batch_ami", 0) - best.get("batch_ami", 0) >= _MIN_GAIN:
            reason = f"its clusters follow {self.settings['batch']!r} less"
        elif present["share_reproducible"] >= MIN_SHARE:
            return "Keep your PCs and k: nearly all cells are in reproducible clusters."
        elif best["share_reproducible"] - present["share_reproducible"] >= _MIN_GAIN:
            reason = "more of its cells are in reproducible clusters"
        else:
            return "Other PCs and k gain little here: choose a resolution with tl.resolution_sweep."
        return f"Prefer row {rows[1]}, since {reason}: tl.grid_search(adata, row={rows[1]})."

    def format_setting(self, row: int) -> str:
        values = self.table.loc[row]
        genes = f" from {values['n_top_genes']:,} genes" if "n_top_genes" in values else ""
        return (
            f"{values['n_pcs']} dimensions of {values['use_rep']}{genes}, "
            f"k = {values['n_neighbors']}, resolution {values['resolution']:.4g}"
        )

    def _find_compared_rows(self) -> tuple[int, int] | None:
        """Return the user's best row, and the row selected for its number of clusters."""
        present = self.present_rows[self.present_rows["n_clusters"] > 1]
        if present.empty:
            return None
        row = present.sort_values(["selected", "subsample_ari"]).index[-1]
        return row, (self.selected["n_clusters"] == present["n_clusters"][row]).idxmax()

    def _describe_row(self, row: int) -> str:
        values = self.table.loc[row]
        return (
            f"row {row} ({self.format_setting(row)}: mean subsample ARI "
            f"{values['subsample_ari']:.2f}, {_format_share(values['share_reproducible'])} of the "
            "cells in reproducible clusters)"
        )

    @property
    def methods(self) -> str:
        """Two sentences for a methods paragraph."""
        table, settings = self.table, self.settings
        nouns = {
            "use_rep": "representations",
            "n_top_genes": "genes",
            "n_pcs": "dimensions",
            "n_neighbors": "k",
        }
        values = [
            f"{noun} {join_words(map(str, sorted(set(table[name]))))}"
            for name, noun in nouns.items()
            if name in table
        ]
        values.append(
            f"resolutions {table['resolution'].min():.4g} to {table['resolution'].max():.4g}"
        )
        penalty = f", less its AMI with {settings['batch']}" if "batch" in settings else ""
        return (
            f"We scored {format_count(len(table), 'setting')} of Leiden ({'; '.join(values)}) on "
            f"{self._describe_subsamples()}. For each number of clusters, we "
            "selected the setting with the highest sum of its mean ARI with the subsamples and "
            f"its mean ARI with the other settings that differ by at most one cluster{penalty}."
        )

    @property
    def scanpy_calls(self) -> str:
        """Code for a clustering equivalent to the written row's, or nothing if there is none."""
        recipe = self.settings["recipe"]
        method = recipe.get("method", GraphMethod.UMAP.value)
        if "row" not in self.settings or method not in SCANPY_GRAPH_METHODS:
            return ""
        values, use_rep = self.table.loc[self.settings["row"]], self.settings["row_use_rep"]
        accessor = "A.X" if use_rep == "X" else f"A.obsm[{use_rep!r}]"
        return (
            "from anndata.acc import A\n"
            f"sc.pp.neighbors(adata, n_neighbors={values['n_neighbors']}, n_pcs={values['n_pcs']}, "
            f"use={accessor}, metric={recipe['metric']!r}, method={method!r})\n"
            f"sc.tl.leiden(adata, resolution={values['resolution']}, flavor='igraph', "
            "n_iterations=2)"
        )
