"""A reference with its checked recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import compute_digest
from .._core.errors import UnsupportedError
from .._core.labels import Labels
from .._core.recipe import Parameters, Recipe, Restriction, build_recipe
from .._core.states import Reproduction


class PreprocessingRecord(NamedTuple):
    """The outcome of inferring the steps before the neighbour search."""

    parameters: Parameters
    fixed_reason: str = ""
    """Why the earliest steps, or all, cannot be rerun. It completes "because ..."."""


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


@dataclass(frozen=True)
class Reference:
    name: str
    labels: Labels
    parameters: Parameters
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
    fixed_preprocessing_reason: str = ""
    """Why the preprocessing, or its earliest steps, cannot be rerun."""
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

    def list_stored_recipes(self) -> list[Recipe]:
        """Return the recipes whose graph and coordinates are in the scored object."""
        later_steps = (step for step in self.steps[1:] if not step.is_separate)
        return [self.recipe, *(step.reference.recipe for step in later_steps)]

    @property
    def recipe(self) -> Recipe:
        return build_recipe(self.parameters)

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


def make_step(reference: Reference, object_record: Mapping[str, Any] | None = None) -> Step:
    labels, is_separate = reference.labels, object_record is not None
    coordinates = object_record["obsm"].values() if object_record else ()
    fingerprint = compute_digest(labels.codes, *coordinates)
    cell_count = int((labels.codes >= 0).sum())
    return Step(reference, cell_count, len(labels.names), fingerprint, is_separate, object_record)
