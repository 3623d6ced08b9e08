"""A stored grid search: its table, and its answer in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from anndata import AnnData

from .._core.messages import format_count, join_words
from .._core.staleness import Staleness
from .._core.states import GraphMethod, ResultType
from .._io.entries import open_entry, read_user_params
from .._io.layout import list_result_keys
from ..stages._graphs import SCANPY_GRAPH_METHODS

_CAVEAT = (
    "Settings are ranked only within a number of clusters: stability does not tell how many cell "
    "types there are."
)


@dataclass(frozen=True, eq=False)
class GridSearchSummary:
    key: str
    table: pd.DataFrame
    """One row per setting."""
    settings: Mapping[str, Any]
    """The parameters of the call. ``row`` and ``column`` are set if a partition was written."""
    staleness: Staleness

    @property
    def selected(self) -> pd.DataFrame:
        """The best row for each number of clusters, by ascending number."""
        return self.table[self.table["selected"]].sort_values("n_clusters")

    @property
    def answer(self) -> str:
        """A few sentences, with a flag if the search is stale."""
        counts = self.table["n_clusters"]
        span = str(counts.min()) if counts.nunique() == 1 else f"{counts.min()} to {counts.max()}"
        flag = f" ({self.staleness.short_message})" if self.staleness else ""
        sentences = [f"Scored {format_count(len(counts), 'setting')} with {span} clusters{flag}."]
        if "row" in self.settings:
            description = self._describe_row(self.settings["row"])
            sentences.append(f"obs[{self.settings['column']!r}] is {description}.")
        if self.table["present"].any() and not self.settings["searched_resolutions"]:
            sentences.append(self._describe_present(self.table["present"].idxmax()))
        if self.table["use_rep"].nunique() > 1 and "batch" not in self.settings:
            sentences.append("To compare integrations, pass batch=: batch effects are stable too.")
        return " ".join([*sentences, _CAVEAT])

    def format_setting(self, row: int) -> str:
        values = self.table.loc[row]
        genes = f" from {values['n_top_genes']:,} genes" if "n_top_genes" in values else ""
        return (
            f"{values['n_pcs']} dimensions of {values['use_rep']}{genes}, "
            f"k = {values['n_neighbors']}, resolution {values['resolution']:.4g}"
        )

    def _describe_row(self, row: int) -> str:
        count, ari = self.table["n_clusters"][row], self.table["subsample_ari"][row]
        return (
            f"row {row} ({self.format_setting(row)}), with {format_count(count, 'cluster')} and a "
            f"mean subsample ARI of {ari:.2f}"
        )

    def _describe_present(self, row: int) -> str:
        sentence = f"Your setting is {self._describe_row(row)}"
        best_rows = self.selected.index[
            self.selected["n_clusters"] == self.table["n_clusters"][row]
        ]
        if best_rows.empty:
            return f"{sentence}."
        if (best := best_rows[0]) == row:
            return f"{sentence}; it is the one selected for that number."
        return (
            f"{sentence}; row {best} ({self.format_setting(best)}) is selected for that number, "
            f"with {self.table['subsample_ari'][best]:.2f}."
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
            f"{format_count(settings['n_runs'], 'subsample')} of {100 * settings['fraction']:.4g}% "
            "of the cells, with the coordinates held fixed. For each number of clusters, we "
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


def open_grid_search(adata: AnnData, key: str | None = None) -> GridSearchSummary:
    """Return the stored search, and warn if it is stale."""
    key, entry, staleness = open_entry(adata, key, ResultType.GRID_SEARCH)
    table = entry["table"].drop(columns="digest").astype({"use_rep": "str"})
    table.index = pd.RangeIndex(len(table), name="row")
    return GridSearchSummary(key, table, read_user_params(entry), staleness)


def open_grid_searches(adata: AnnData) -> list[GridSearchSummary]:
    return [open_grid_search(adata, key) for key in list_result_keys(adata, ResultType.GRID_SEARCH)]
