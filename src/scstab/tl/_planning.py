"""The pipelines from which a tool plans its runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from anndata import AnnData

from .._core.errors import UnsupportedError
from .._core.messages import join_words
from .._execute.dataset import Dataset
from .._execute.engines import EngineChoice
from .._runs.reference import Preprocessing, Reference
from .._runs.runs import list_functions
from ..stages import Function
from ..stages._pipeline import Pipeline
from ._preprocessing import check_available, resolve_preprocessing

type Embed = Callable[[AnnData], Any] | Literal["auto", "standard", "fixed"] | None

_EMBED_NAMES = ("auto", "standard", "fixed")
EMBED_ADVICE = """Pass your own preprocessing as embed=, for example:
    def embed(adata):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        return sc.pp.pca(adata.X)"""


def validate_embed(embed: object, pipeline: object = None) -> None:
    if not (embed is None or callable(embed) or (isinstance(embed, str) and embed in _EMBED_NAMES)):
        raise TypeError(
            "embed must be a function of an AnnData, 'auto', 'fixed' or 'standard', not "
            f"{embed!r:.60}."
        )
    if isinstance(pipeline, Pipeline) and callable(embed):
        raise ValueError("Both embed= and pipeline= state the preprocessing. Omit embed=.")


@dataclass
class PlanningContext:
    """A checked reference, whose preprocessing is resolved when a plan first needs it."""

    adata: AnnData
    reference: Reference
    dataset: Dataset
    engine: EngineChoice
    random_state: int
    used_preprocessing: Preprocessing = Preprocessing()  # noqa: RUF009
    """What this call's runs rerun, or why they do not."""

    def get_stored_pipeline(self, *, rebuild: bool) -> Pipeline:
        """Return the stages that start from the stored coordinates, or from the stored graph."""
        pipeline = self.reference.pipeline.clustering
        if not callable(self.engine):
            check_available(pipeline)
            if rebuild:  # a function builds its own graph, of any kind
                self.reference.get_rebuildable_recipe()
        elif not list_functions(pipeline):
            reference = replace(self.reference, custom_clustering=Pipeline())
            pipeline = reference.pipeline.clustering
            pipeline = pipeline.replace(cluster=Function(self.engine, replaced=pipeline["cluster"]))
        return pipeline

    def get_pipeline(self, embed: Embed | Literal["inferred"]) -> Pipeline:
        """Return the stages of the runs that change the cells or the preprocessing.

        ``"inferred"`` is like ``"auto"``, but applies with an engine function too.
        """
        clustering = self.get_stored_pipeline(rebuild=True)
        if embed in (None, "fixed"):
            return clustering
        is_stated = self.reference.preprocessing.is_stated
        if callable(embed):
            if self.reference.recipe.use_rep is None:
                raise UnsupportedError(
                    "embed needs to know which .obsm entry it replaces. State it with "
                    "scstab.tl.set_reference(adata, reference, use_rep=..., engine=...)."
                )
            self.used_preprocessing = Preprocessing(Pipeline(input=Function(embed)), is_stated=True)
        elif embed == "auto" and callable(self.engine) and not is_stated:
            self.hold_fixed(
                "an engine function may read any slot (embed='standard' reruns the preprocessing)"
            )
        else:
            resolved = resolve_preprocessing(self.adata, self.reference, self.dataset)
            self.reference = replace(self.reference, preprocessing=resolved)
            self.used_preprocessing = resolved
        if embed == "standard" and not self.used_preprocessing.stages:
            raise self.create_error("be rerun", EMBED_ADVICE)
        return self.used_preprocessing.stages | clustering

    def hold_fixed(self, reason: str) -> None:
        self.used_preprocessing = Preprocessing(fixed_reason=reason)

    def describe_reference(self) -> Reference:
        """Return the reference as the result describes it: with the stages that the runs use."""
        reference = replace(self.reference, preprocessing=self.used_preprocessing)
        if reference.recipe.algorithm != "custom":
            return reference
        clustering = self.get_stored_pipeline(rebuild=False)
        own_names = (name for name in clustering if name != "naming")
        return replace(reference, custom_clustering=clustering.select(own_names))

    def create_error(self, goal: str, advice: str) -> ValueError:
        reason = self.used_preprocessing.fixed_reason or "it started from other values"
        problem = f"The preprocessing of {self.reference.name!r} cannot {goal}"
        return ValueError(f"{problem}, because {reason}. {advice}")


def describe_fixed_stages(pipeline: Pipeline) -> str:
    """Return ``held_fixed`` of a plan that changes the cells or their counts."""
    if titles := pipeline.preprocessing.list_titles():
        stages = join_words(titles)
        return f"the clustering settings (the preprocessing was rerun in every run: {stages})"
    return "the stored coordinates (the preprocessing was not rerun) and the clustering settings"
