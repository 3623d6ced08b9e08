"""What a sweep scores: new clusterings under one recipe, or the user's columns."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._core.labels import encode_labels, to_numbered_categorical
from ..._core.messages import emit_warning, quote_names
from ..._core.recipe import NEIGHBOR_PARAMETERS, Parameter, Parameters
from ..._core.states import Reproduction, Source
from ..._execute.dataset import Dataset
from ..._execute.engines import FAST_ENGINE, select_engine
from ..._runs.reference import Reference
from ..._runs.runs import make_unchanged_run
from .scoring import Clustering

DEFAULT_RESOLUTIONS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.5, 2.0)
_LEIDEN_PARAMETERS = {"algorithm": "leiden", "n_iterations": 2, "use_weights": True}


class SweepSubject(NamedTuple):
    dataset: Dataset
    resolutions: list[float]
    """Ascending."""
    parameters: Parameters
    """The recipe of new clusterings, without the resolution and the seed."""
    user_references: list[Reference]
    """The user's columns, one per resolution, or none."""

    def list_user_clusterings(self) -> list[Clustering]:
        return [
            Clustering(
                reference.recipe,
                np.asarray(reference.labels.to_categorical().codes),
                reference.labels.order,
            )
            for reference in self.user_references
        ]

    def find_shared_parameters(self) -> dict[str, object]:
        """Return the parameters of the neighbour search that all resolutions share."""
        recipes = [reference.recipe for reference in self.user_references]
        first, *others = recipes or [self.dataset.recipe]
        return {
            name: first[name]
            for name in NEIGHBOR_PARAMETERS
            if all(other[name] == first[name] for other in others)
        }

    def build_reference(self, name: str, clustering: Clustering, engine: str) -> Reference:
        # Other tools rerun it with the kernels, which exactly reproduce only their own partitions.
        is_exact = select_engine(make_unchanged_run(clustering.recipe), engine) is FAST_ENGINE
        return build_reference(name, clustering, self.parameters, is_exact=is_exact)


def add_leiden_parameters(graph_parameters: Parameters, stated: Parameters) -> Parameters:
    """Return the recipe of a new clustering of a graph, without the resolution and the seed."""
    values = _LEIDEN_PARAMETERS | {name: value for name, (value, _) in graph_parameters.items()}
    return {name: Parameter(value, Source.RECORDED) for name, value in values.items()} | stated


def build_reference(
    name: str, clustering: Clustering, parameters: Parameters, *, is_exact: bool
) -> Reference:
    """Return the reference of a partition that scstab computed, whose recipe needs no check."""
    recorded = {
        parameter: Parameter(clustering.recipe[parameter], Source.RECORDED)
        for parameter in ("resolution", "random_state")
    }
    return Reference(
        name,
        encode_labels(to_numbered_categorical(clustering.partition)),
        parameters | recorded,
        Reproduction.EXACTLY if is_exact else Reproduction.APPROXIMATELY,
        labelled_only=bool((clustering.partition < 0).any()),
    )


def build_user_subject(dataset: Dataset, references: list[Reference]) -> SweepSubject:
    """Return the subject of the user's columns, or raise if they cannot be compared."""
    references = sorted(references, key=lambda reference: reference.recipe.resolution)
    for reference in references:
        if reference.reproduced == Reproduction.NO:
            raise ValueError(
                f"The recipe of {reference.name!r} does not reproduce it, so subsamples would not "
                "either. Remove it from partitions=, and score it with scstab.tl.subsample."
            )
        reference.get_rebuildable_recipe()
    for coarse, fine in pairwise(references):
        _check_comparable(coarse, fine)
    resolutions = [reference.recipe.resolution for reference in references]
    subject = SweepSubject(dataset, resolutions, {}, references)
    shared = subject.find_shared_parameters()
    if differing := [name for name in NEIGHBOR_PARAMETERS if name not in shared]:
        emit_warning(
            f"The recipes of these partitions differ in {quote_names(differing)}, not only in "
            "their resolution. Each partition is scored under its recipe. To state the recipes, "
            "call scstab.tl.set_reference."
        )
    return subject


def _check_comparable(coarse: Reference, fine: Reference) -> None:
    names = f"{coarse.name!r} and {fine.name!r}"
    if f"{coarse.recipe.resolution:.4g}" == f"{fine.recipe.resolution:.4g}":
        raise ValueError(
            f"{names} both have resolution {fine.recipe.resolution:.4g}. Remove one from "
            "partitions=, or state its resolution with scstab.tl.set_reference."
        )
    if not np.array_equal(coarse.clustered_mask, fine.clustered_mask):
        raise ValueError(
            f"{names} are clusterings of different cells. Sweep them in separate calls, each with "
            "its key_added=."
        )
