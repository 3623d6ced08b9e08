"""Controls: each execution path on all cells, with nothing perturbed but the seeds."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.names import get_function_name
from .._core.states import CONTROL
from .._perturbations.embedding import derive_integration_seed
from .._perturbations.seed import list_seed_variants
from .._preprocessing.pipeline import Pipeline
from .._runs.reference import Reference
from .._runs.runs import Run
from ..stages._cells import Thinning
from .engines import FAST_ENGINE
from .task import Engine

SLOW_ENGINE_SEED_COUNT = 5
_REFIT_CONTROL = f"{CONTROL}_refit"


class ExecutionPath(NamedTuple):
    """All that distinguishes a run from the reference, besides its perturbation."""

    engine: Engine
    rebuild: bool
    """Whether it needs another graph than the reference's."""
    embed: Pipeline | Callable[[Any], Any] | None = None
    from_counts: bool = False
    """Whether a user's function receives the counts in place of the stored cells."""

    @property
    def has_user_code(self) -> bool:
        return self.engine.is_user_function or callable(self.embed)

    @property
    def reruns_harmony(self) -> bool:
        return isinstance(self.embed, Pipeline) and self.embed.harmony is not None

    def format_control_name(self, reference: Reference) -> str:
        parts = [_REFIT_CONTROL if isinstance(self.embed, Pipeline) else CONTROL]
        if self.engine.is_user_function:
            parts.append("function")
        if self.engine is not FAST_ENGINE:
            parts.append(self.engine.name)
        if callable(self.embed):
            parts += ["counts" if self.from_counts else "embed", get_function_name(self.embed)]
        if not (self.rebuild or self.engine.is_user_function or reference.rebuilds_stored_graph):
            parts.append("stored_graph")
        return "_".join(parts)

    def list_control_runs(self, reference: Reference) -> list[Run]:
        """Return runs under other seeds. The reference's own could replay it, and score 1.

        Harmony's seed varies too, as it does among the perturbed runs.
        """
        recipes = list_seed_variants(reference.recipe)[1:]
        if self.engine is not FAST_ENGINE or self.reruns_harmony:
            recipes = recipes[:SLOW_ENGINE_SEED_COUNT]
        return [
            Run(
                "",
                "none",
                "",
                recipe,
                self.rebuild,
                embed=self.embed,
                thinning=Thinning(1.0, ()) if self.from_counts else None,
                integration_seed=derive_integration_seed(recipe.random_state)
                if self.reruns_harmony
                else 0,
            )
            for recipe in recipes
        ]


def get_execution_path(run: Run, engine: Engine, reference: Reference) -> ExecutionPath:
    """Return the path of ``run``. Paths with equivalent graphs are equal, and share a control."""
    # An engine function builds its graph itself.
    needs_other_graph = (
        run.rebuild and not engine.is_user_function and not reference.rebuilds_stored_graph
    )
    from_counts = run.thinning is not None and (callable(run.embed) or engine.is_user_function)
    return ExecutionPath(engine, needs_other_graph or run.embed is not None, run.embed, from_counts)


def is_refit_control(name: str) -> bool:
    """Return whether the control ``name`` belongs to runs of the inferred pipeline."""
    return name.startswith(_REFIT_CONTROL)


def is_embed_control(name: str) -> bool:
    """Return whether the control ``name`` belongs to runs of a user's ``embed`` function."""
    return not is_refit_control(name) and ("_embed_" in name or "_counts_" in name)
