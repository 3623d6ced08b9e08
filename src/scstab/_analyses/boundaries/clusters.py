"""The evidence for the clusters of one result, and the action that follows for each."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, zip_longest
from typing import Literal, NamedTuple, Self, cast

import numpy as np
import pandas as pd

from ..._core.arguments import validate_list, validate_string
from ..._core.errors import UnsupportedError
from ..._core.messages import join_words
from ..._core.states import Reproduction
from ..._input.geometry import read_geometry
from ..._io.schema import BOUNDARY_COLUMNS, BOUNDARY_PARAMS
from ..._text.names import truncate_text
from ..._text.tables import Record
from ..interface import Analysis, AnalysisContext
from .artefacts import Artefact, Covariate, read_covariates, screen_clusters
from .density import (
    MAX_BOUNDARY_CLUSTERS,
    MAX_DENSITY_RATIO,
    PAIR_COLUMNS,
    build_pair_mask,
    check_cluster_count,
    count_pairs,
)
from .evidence import (
    TABLE_COLUMNS,
    Entry,
    Evidence,
    SplitSettings,
    add_split_tests,
    classify_evidence,
    digest_covariates,
    find_entry,
    read_sampled_expression,
)
from .merging import (
    MIN_COCLUSTERING,
    Merger,
    Merging,
    compute_mixing_rates,
)

type Action = Literal["keep", "merge", "merge unless", "check"]

_MAX_NAMED_GENES = 4
_MIRRORED_COLUMNS = {"first": "second", "cluster": "other", "genes": "other_genes"}


class Advice(NamedTuple):
    action: Action
    partners: Sequence[str] = ()
    """The clusters to merge with."""
    subject: str = ""
    """The column to check, or the genes that a merge would give up."""


class ClusterEvidence(Analysis):
    """It loads for every result, and computes each part on first use.

    The split tests are read if they were stored. Its option is ``max_density_ratio``.
    """

    name = "boundaries"
    stored_keys = (
        "recipe",
        *(f"params/{name}" for name in BOUNDARY_PARAMS),
        *(f"table/{name}" for name in BOUNDARY_COLUMNS),
    )

    @classmethod
    def load(cls, context: AnalysisContext) -> Self:
        return cls(context)

    def __init__(self, context: AnalysisContext) -> None:
        self.context, self.labels, self.noun = context, context.result.labels, context.noun

    @cached_property
    def _entry(self) -> Entry | None:
        return find_entry(self.context.adata, self.context.result)

    @cached_property
    def settings(self) -> SplitSettings:
        """The caller's ``sample`` and ``qc``, or else those of the stored tests."""
        context, params = self.context, self._entry["params"] if self._entry else {}
        stored = SplitSettings.from_params(params, context.adata)
        qc = validate_list("qc", context.qc, validate_string) or stored.qc
        sample = stored.sample if context.sample is None else context.sample
        return stored._replace(sample=sample, qc=qc)

    @cached_property
    def covariates(self) -> list[Covariate]:
        result, (sample, qc, *_) = self.context.result, self.settings
        batches = result.reference.list_batch_columns()
        name = result.annotation or result.reference_name
        return read_covariates(self.context.adata, self.labels, sample, qc, batches, name)

    @property
    def samples(self) -> Covariate | None:
        return next((item for item in self.covariates if item.kind == "sample"), None)

    @property
    def stated_qc(self) -> list[Covariate]:
        names = self.settings.qc
        return [item for item in self.covariates if item.kind != "sample" and item.name in names]

    @cached_property
    def _counted_pairs(self) -> tuple[pd.DataFrame, str]:
        """The table of ``count_pairs``, which is empty if there is a reason."""
        if self._entry is not None:
            return self._entry["table"][list(PAIR_COLUMNS)], ""
        try:
            check_cluster_count(self.labels)
            geometry = read_geometry(self.context.adata, self.context.result)
        except UnsupportedError as reason:
            return pd.DataFrame(columns=PAIR_COLUMNS, dtype=int), str(reason)
        return count_pairs(self.labels, geometry), ""

    @property
    def unavailable(self) -> str:
        """Why the boundaries could not be measured, or an empty string."""
        return self._counted_pairs[1]

    @cached_property
    def adjacency(self) -> np.ndarray:
        return build_pair_mask(self.labels, self._counted_pairs[0])

    def run_tests(self, settings: SplitSettings, n_jobs: int | None = None) -> pd.DataFrame:
        """Return the table to store. Without usable expression, no pair is tested."""
        pairs, expression = self._counted_pairs[0], None
        if len(pairs):
            with suppress(UnsupportedError):
                expression = read_sampled_expression(self.context.adata, self.labels, *settings[2:])
        seed = settings.random_state
        return add_split_tests(pairs, self.labels, expression, self.covariates, seed, n_jobs)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The table of ``classify_evidence``."""
        entry, digest = self._entry, digest_covariates(self.covariates)
        is_current = entry is not None and entry["params"]["covariates"] == digest
        stored = entry["table"] if entry and is_current else self.run_tests(self.settings)
        sizes = np.array(list(self.labels.count_cells().values()))
        max_density_ratio = self.context.options.get(self.name, MAX_DENSITY_RATIO)
        return classify_evidence(stored, self.labels.names, sizes, max_density_ratio)

    @property
    def is_untested(self) -> bool:
        """Whether clusters may be adjacent, but no split between them could be tested."""
        return bool(self.unavailable or (len(self.pairs) and self.pairs["p"].isna().all()))

    def require_pairs(self) -> pd.DataFrame:
        if self.unavailable:
            raise UnsupportedError(self.unavailable)
        return self.pairs

    def build_table(self) -> pd.DataFrame:
        mixed = compute_mixing_rates(self.context.result, self.pairs)
        return self.pairs.assign(mixed=mixed)[TABLE_COLUMNS].set_index("cluster")

    @cached_property
    def sides(self) -> pd.DataFrame:
        """Each pair from both sides, weakest evidence first, and then by connectivity."""
        swapped = _MIRRORED_COLUMNS | {other: name for name, other in _MIRRORED_COLUMNS.items()}
        table = pd.concat([self.pairs, self.pairs.rename(columns=swapped)], ignore_index=True)
        strengths = pd.Index(list(Evidence)).get_indexer(table["evidence"])
        return table.iloc[np.lexsort((-table["connectivity"], strengths))]

    @cached_property
    def side_records(self) -> dict[str, list[Record]]:
        """The rows of ``sides``, by cluster."""
        records: dict[str, list[Record]] = {}
        for record in cast(list[Record], self.sides.to_dict("records")):
            records.setdefault(record["cluster"], []).append(record)
        return records

    @cached_property
    def artefacts(self) -> dict[str, Artefact]:
        if len(self.labels.names) > MAX_BOUNDARY_CLUSTERS:
            return {}
        flagged = screen_clusters(self.covariates, self.adjacency)
        return {self.labels.names[code]: artefact for code, artefact in flagged.items()}

    def merge_clusters(self, by: Literal["evidence", "runs"], min_coclustering: float) -> Merging:
        merger = Merger(self.context.result, self.context.thresholds, min_coclustering)
        if by == "runs":
            return merger.by_runs
        return merger.join_across(self.pairs, [Evidence.UNSUPPORTED])

    @cached_property
    def _mergings(self) -> tuple[Merging, Merging] | None:
        """The advised joins, and those that are then possible across continuous boundaries."""
        if self.context.result.staleness.cells_changed:
            return None
        try:
            merger = Merger(self.context.result, self.context.thresholds, MIN_COCLUSTERING)
        except UnsupportedError:
            return None
        evidence = [Evidence.UNSUPPORTED, Evidence.CONTINUOUS]
        advised = merger.join_across(self.pairs, evidence[:1])
        return advised, merger.join_across(self.pairs, evidence, advised)

    @property
    def merging(self) -> Merging | None:
        """The default of ``get.merged``, or ``None`` where that cannot be computed."""
        return self._mergings and self._mergings[0]

    @cached_property
    def advice(self) -> dict[str, Advice]:
        """The action for each cluster, worst recovered first."""
        names = self.context.recovery.pooled.sort_values("recovery_rate", kind="stable").index
        return {name: self._advise(name, self.side_records.get(name, [])) for name in names}

    def _advise(self, name: str, sides: list[Record]) -> Advice:
        if name in self.artefacts:
            return Advice("check", subject=self.artefacts[name].column)
        for side in sides:
            # If the other cluster is flagged, the artefact is that one.
            if side["evidence"] == Evidence.TECHNICAL and side["other"] not in self.artefacts:
                return Advice("check", subject=side["explained_by"])
        is_reproduced = self.context.result.get_reproduction() != Reproduction.NO
        if self._mergings is None or not sides or not is_reproduced:
            return Advice("keep")
        advised, optional = (merging.list_partners(name) for merging in self._mergings)
        if advised:
            return Advice("merge", advised)
        if not self.context.recovery.pooled["reproducible"][name]:
            for side in sides:
                if side["evidence"] == Evidence.CONTINUOUS and side["other"] in optional:
                    return Advice("merge unless", [side["other"]], _name_genes(side))
        return Advice("keep")


def _name_genes(side: Record) -> str:
    """Name the leading genes of the two clusters in turn."""
    genes = chain(*zip_longest(side["genes"].split(", "), side["other_genes"].split(", ")))
    names = list(map(truncate_text, filter(None, genes)))
    return join_words(names[:_MAX_NAMED_GENES] or ["its genes"])
