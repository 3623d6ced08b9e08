"""Controls: each execution path on all cells, with nothing changed but the seeds."""

from dataclasses import replace
from typing import NamedTuple

from .._core.states import CONTROL
from .._runs.reference import Reference
from .._runs.runs import Run, derive_seed, list_control_seeds, list_functions, make_unchanged_run
from ..stages._cells import Thinning
from ..stages._pipeline import Pipeline
from .engines import FAST_ENGINE, EngineChoice, select_engine
from .task import Engine

SLOW_ENGINE_SEED_COUNT = 5


class ExecutionPath(NamedTuple):
    """All that distinguishes a run from the reference, besides its perturbation."""

    engine: Engine
    pipeline: Pipeline
    """The unperturbed stages."""
    rebuild: bool
    """Whether it needs another graph than the reference's."""
    from_counts: bool = False
    """Whether a user's function receives the counts in place of the stored cells."""

    @property
    def has_user_code(self) -> bool:
        return bool(list_functions(self.pipeline))

    @property
    def repeats_reference_check(self) -> bool:
        """Whether its runs are the reruns with which the reference's recipe was checked."""
        return self.engine is FAST_ENGINE and not self.rebuild

    def format_control_name(self, reference: Reference) -> str:
        """Return a name for readers, such as ``control_refit``."""
        functions = list_functions(self.pipeline.preprocessing)
        parts = [CONTROL, "refit"] if self.pipeline.preprocessing and not functions else [CONTROL]
        if self.engine.is_user_function:
            parts.append("function")
        if self.engine is not FAST_ENGINE:
            parts.append(self.engine.name)
        if functions:
            parts += ["counts" if self.from_counts else "embed", functions[-1].function_name]
        if not (self.rebuild or self.engine.is_user_function or reference.rebuilds_stored_graph):
            parts.append("stored_graph")
        return "_".join(parts)

    def list_control_runs(self) -> list[Run]:
        """Return runs under other seeds. The reference's own could replay it, and score 1."""
        seeds = list_control_seeds(self.pipeline.recipe.random_state)
        if self.engine is not FAST_ENGINE or self.pipeline.is_random:
            seeds = seeds[:SLOW_ENGINE_SEED_COUNT]
        thinning = Thinning(1.0, ()) if self.from_counts else None
        pipelines = (self.pipeline.set_parameters("cluster", random_state=seed) for seed in seeds)
        runs = (make_unchanged_run(pipeline, rebuild=self.rebuild) for pipeline in pipelines)
        return [
            replace(run, thinning=thinning).reseed(derive_seed(seed))
            for run, seed in zip(runs, seeds, strict=True)
        ]


def get_execution_path(
    run: Run, baseline: Pipeline, engine: EngineChoice, reference: Reference
) -> ExecutionPath:
    """Return the path of ``run``, a perturbation of ``baseline``. Equal paths share a control."""
    pipeline = baseline if run.preprocessing else baseline.clustering
    selected = select_engine(make_unchanged_run(pipeline), engine)
    # An engine function builds its graph itself.
    needs_other_graph = (
        run.rebuild and not selected.is_user_function and not reference.rebuilds_stored_graph
    )
    from_counts = run.thinning is not None and bool(list_functions(pipeline))
    rebuild = needs_other_graph or bool(pipeline.preprocessing)
    return ExecutionPath(selected, pipeline, rebuild, from_counts)
