"""How the runs of a plan obtain their coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.messages import join_words
from .._core.names import get_function_name
from .._core.recipe import build_recipe
from .._preprocessing.parameters import list_step_names
from .._preprocessing.pipeline import Pipeline
from .._runs.reference import PreprocessingRecord

_FIXED_COORDINATES = (
    "the stored coordinates (the preprocessing was not rerun) and the clustering settings"
)


class Embedding(NamedTuple):
    embed: Pipeline | Callable[[Any], Any] | None = None
    """What computes a run's coordinates, or ``None`` to keep the stored ones."""
    record: PreprocessingRecord | None = None
    """The outcome of the inference, if there was one."""

    def describe_steps(self) -> str:
        """Return the steps that ``embed`` reruns, as a noun phrase."""
        if callable(self.embed):
            return f"the function {get_function_name(self.embed)}"
        assert self.record is not None
        return join_words(list_step_names(build_recipe(self.record.parameters)))

    def describe_fixed_steps(self) -> str:
        if self.embed is None:
            return _FIXED_COORDINATES
        steps = self.describe_steps()
        return f"the clustering settings (the preprocessing was rerun in every run: {steps})"


STORED_COORDINATES = Embedding()


def derive_integration_seed(*entropy: int) -> int:
    """Return a Harmony seed. It is hashed, so that no run replays a small seed of the user's."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
