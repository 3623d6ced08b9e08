"""A reference with its checked recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import compute_digest
from .._core.errors import UnsupportedError
from .._core.labels import LabelOrigin, Labels
from .._core.recipe import Parameters, Recipe, Restriction, build_recipe
from .._core.staleness import Staleness
from .._core.states import Reproduction, Source
from ..stages._clustering import Naming, Subcluster, build_clustering
from ..stages._function import Function
from ..stages._pipeline import Pipeline
from ..stages._serialization import UnavailableStage


class Preprocessing(NamedTuple):
    """The stages before the neighbour search, as far as they can be rerun."""

    stages: Pipeline = Pipeline()
    fixed_reason: str = ""
    """Why the earliest stages, the genes or all stages are fixed. It completes "because ..."."""
    fingerprint: str = ""
    """The digest of the values that the stages were checked on. It is empty before any check."""
    is_stated: bool = False
    failure: str = ""
    """Why stated stages do not reproduce the labels, if they do not."""

    def list_stated_batches(self) -> list[str]:
        """Return Harmony's columns, if the user stated them."""
        row = self.stages.list_recipe_rows().get("batch")
        return self.stages["harmony"].list_columns() if row and row.source == Source.STATED else []


class Step(NamedTuple):
    """One of the clusterings whose clusters were named, merged or subclustered into the labels."""

    reference: Reference
    """Its labels are missing outside the cells that it clustered."""
    cell_count: int
    cluster_count: int
    fingerprint: str
    """The digest of its labels and, in an object of its own, of its coordinates."""
    is_separate: bool = False
    """Whether it was made in an object of its own."""
    object_record: Mapping[str, Any] | None = None
    """What the runs need of that object. Only the saved reference keeps it, not the result."""

    def replace_preprocessing(self, preprocessing: Preprocessing) -> Step:
        return self._replace(reference=replace(self.reference, preprocessing=preprocessing))


@dataclass(frozen=True)
class Reference:
    name: str
    labels: Labels
    parameters: Parameters
    """Those of the graph and the clusterer."""
    reproduced: Reproduction
    ari: float = 1.0
    """The ARI between the labels and a rerun."""
    fixed_graph_reason: str = ""
    """Why the graph cannot be rebuilt, if it cannot."""
    is_induced_subgraph: bool = False
    """Whether cells were removed after the graph was built, so that a rebuilt graph differs."""
    restrict_to: Restriction | None = None
    labelled_only: bool = False
    """Whether cells without a label are removed from the graph before clustering."""
    is_stated: bool = False
    """Whether the user called ``set_reference``, and so accepts any outcome."""
    replay_tried: bool = True
    """Whether an exact replay has been tried, or is known to be impossible."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    custom_clustering: Pipeline = field(default_factory=Pipeline)
    """The stages from ``neighbors`` on, if any is a user's function."""
    origin: LabelOrigin = field(default_factory=LabelOrigin)
    steps: tuple[Step, ...] = ()
    """Parent first. If there are any, ``parameters`` are those of the first."""

    @property
    def root(self) -> Reference:
        """The reference with the labels of its first step, which its recipe should reproduce."""
        if not self.steps:
            return self
        first = self.steps[0].reference
        return replace(
            self, name=first.name, labels=first.labels, reproduced=first.reproduced, steps=()
        )

    def list_step_references(self) -> list[Reference]:
        """Return the reference of each step, or only this one if it has no steps."""
        return [self.root, *(step.reference for step in self.steps[1:])]

    def drop_pipeline(self) -> Reference:
        """Return only the labels and their steps, as partitions made elsewhere are scored."""
        return replace(
            self,
            parameters={},
            reproduced=Reproduction.NOT_CHECKED,
            preprocessing=Preprocessing(),
            custom_clustering=Pipeline(),
        )

    def list_stored_references(self) -> list[Reference]:
        """Return the clusterings whose graph and coordinates are in the scored object."""
        return [self, *(step.reference for step in self.steps[1:] if not step.is_separate)]

    def list_columns(self) -> list[str]:
        """Return the ``.obs`` columns that any stage reads."""
        return self.pipeline.list_columns()

    def list_batch_columns(self) -> list[str]:
        """Return the columns by which the genes, the coordinates or the graph were balanced."""
        stages = (
            self.pipeline.get(name) for name in ("select_genes", "combat", "harmony", "neighbors")
        )
        return list(
            dict.fromkeys(name for stage in stages if stage for name in stage.list_columns())
        )

    def is_affected_by(self, staleness: Staleness) -> bool:
        """Return whether any input of the pipeline has changed."""
        return any(
            staleness.affects(reference.recipe.use_rep, self.list_columns())
            for reference in self.list_stored_references()
        )

    def list_recipe_rows(self) -> Parameters:
        """Return the known parameters of the first step, in the order of its stages."""
        ordered = {name: self.parameters[name] for name in Recipe() if name in self.parameters}
        return self.preprocessing.stages.list_recipe_rows() | ordered

    @cached_property
    def recipe(self) -> Recipe:
        return build_recipe(self.list_recipe_rows())

    @cached_property
    def pipeline(self) -> Pipeline:
        """All stages, from stored values to the labels."""
        clustering = build_clustering(self.parameters)
        stages = {**self.preprocessing.stages, **self.custom_clustering}
        for name, stage in clustering.items():
            if isinstance(custom := stages.get(name, stage), Function):
                stages[name] = replace(custom, replaced=stage)
            elif not isinstance(custom, UnavailableStage):
                stages[name] = stage
        for index, step in enumerate(self.steps[1:], 1):
            stages[format_subcluster_name(index)] = Subcluster(
                step.reference.name, step.reference.pipeline, step.is_separate
            )
        return Pipeline(**stages, **{"naming": Naming(self.name)} if self.steps else {})

    @property
    def is_standard(self) -> bool:
        """Whether the runs use the standard pipeline, which did not make the labels."""
        return self.origin.clustering == "standard" and bool(self.parameters)

    @property
    def is_replayable(self) -> bool:
        return self.reproduced == Reproduction.EXACTLY and self.recipe.obsp is not None

    @property
    def rebuilds_stored_graph(self) -> bool:
        """Whether a graph rebuilt from the coordinates equals the reference's graph."""
        differs = self.is_induced_subgraph or self.recipe.approximate_graph
        return not (self.fixed_graph_reason or differs)

    @property
    def clustered_mask(self) -> np.ndarray:
        codes = self.root.labels.codes
        return codes >= 0 if self.labelled_only else np.ones(len(codes), bool)

    def get_rebuildable_recipe(self) -> Recipe:
        """Return the recipe for a perturbation that rebuilds the graph, or raise if it cannot."""
        if self.fixed_graph_reason:
            raise UnsupportedError(
                f"obsp[{self.recipe.obsp!r}] cannot be rebuilt from a stored representation: "
                f"{self.fixed_graph_reason}. Use scstab.tl.subsample with rebuild_graph=False, or "
                "pass an engine function that rebuilds it."
            )
        return self.recipe


def format_subcluster_name(step_index: int) -> str:
    """Return the key in the pipeline of ``Reference.steps[step_index]``."""
    return "subcluster" if step_index == 1 else f"subcluster_{step_index}"


def make_step(reference: Reference, object_record: Mapping[str, Any] | None = None) -> Step:
    labels, is_separate = reference.labels, object_record is not None
    coordinates = object_record["obsm"].values() if object_record else ()
    fingerprint = compute_digest(labels.codes, *coordinates)
    cell_count = int((labels.codes >= 0).sum())
    return Step(reference, cell_count, len(labels.names), fingerprint, is_separate, object_record)
