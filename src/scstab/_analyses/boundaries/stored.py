"""The stored split tests: in a stability result, or under a key of their own."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._analysis.result import Result
from ..._core.arrays import compute_digest
from ..._core.labels import Labels, encode_labels
from ..._core.staleness import Staleness
from ..._core.states import ResultType
from ..._io.entries import open_entry, read_entry
from ..._io.fingerprints import check_staleness
from ..._io.layout import list_result_keys
from ..._io.slots import read_column, read_setting
from .artefacts import Covariate
from .evidence import classify_evidence

type Entry = Mapping[str, Any]


class SplitSettings(NamedTuple):
    """The arguments of ``tl.boundaries``."""

    sample: str | None = None
    qc: Sequence[str] = ()
    layer: str | None = None
    gene_symbols: str | None = None
    random_state: int = 0

    @classmethod
    def from_entry(cls, entry: Entry, adata: AnnData) -> SplitSettings:
        """Return the stored settings, less the columns and the layer that no longer exist."""
        params = entry["params"]

        def read_key(name: str, keys: Container[str]) -> str | None:
            return key if (key := read_setting(params, name)) and key in keys else None

        return cls(
            read_key("sample", adata.obs.columns),
            [name for name in map(str, params.get("qc", ())) if name in adata.obs.columns],
            read_key("layer", list(filter(None, adata.layers))),
            read_key("gene_symbols", adata.var.columns),
            read_setting(params, "random_state"),
        )


def digest_covariates(covariates: Sequence[Covariate]) -> str:
    ordered = sorted(covariates, key=lambda covariate: covariate.name)
    return compute_digest(*(part for item in ordered for part in (item.name, item.values)))


def build_entry(
    table: pd.DataFrame, settings: SplitSettings, covariates: Sequence[Covariate]
) -> dict[str, Any]:
    params = {
        name: value for name, value in settings._asdict().items() if value not in (None, [], ())
    }
    params["covariates"] = digest_covariates(covariates)
    texts = table.select_dtypes(exclude="number").columns
    return {"params": params, "table": table.astype(dict.fromkeys(texts, object)).rename(index=str)}


def find_entry(adata: AnnData, result: Result) -> Entry | None:
    """Return the current tests of the result's labels. Those of ``tl.boundaries`` come first."""
    keys = list_result_keys(adata, ResultType.BOUNDARIES)
    entries: list[Entry] = [read_entry(adata, key) for key in keys]
    candidates = [(entry, entry["params"]["fingerprints"]) for entry in entries]
    own = result.analyses.get(ResultType.BOUNDARIES)
    if own is not None and read_setting(own, "recipe") == digest_recipe(result):
        candidates.append((own, own["fingerprints"]))
    for entry, fingerprints in candidates:
        if not check_staleness(adata, fingerprints, scored=result.labels.codes):
            return entry
    return None


def digest_recipe(result: Result) -> str:
    """Digest the settings of the geometry, since a stored analysis outlives a change of recipe."""
    recipe = result.reference.recipe
    settings = recipe.use_rep, recipe.n_pcs, recipe.metric, recipe.n_neighbors, recipe.obsp
    return compute_digest(*map(str, settings))


def encode_clusters(labels: Labels) -> dict[str, Any]:
    return {"names": labels.names, "sizes": np.array(list(labels.count_cells().values()))}


def open_table(
    adata: AnnData, key: str, max_density_ratio: float
) -> tuple[pd.DataFrame, Staleness]:
    """Return the table of a result of ``tl.boundaries``, and what has changed since."""
    _, entry, staleness = open_entry(adata, key, ResultType.BOUNDARIES)
    column, names = read_setting(entry["params"], "reference"), list(map(str, entry["names"]))
    if not staleness and column in adata.obs.columns:  # the labels may have been renamed
        names = encode_labels(read_column(adata, column)).names
    table = classify_evidence(entry["table"], names, np.asarray(entry["sizes"]), max_density_ratio)
    return table, staleness
