"""The options that every perturbation tool takes."""

from dataclasses import dataclass, field

from anndata import AnnData

from .._core.arguments import Seed, validate_choice, validate_seed
from .._core.messages import quote_names
from .._core.states import ResultType, is_control
from .._core.threads import resolve_thread_count
from .._execute.engines import EngineChoice, validate_engine
from .._io.commit import check_slots_free, validate_key
from .._io.saving import STORES
from .._io.schema import ASSIGNMENT_COLUMNS, format_default_key
from ._statement import PipelineChoice, validate_pipeline

_RESERVED_NAMES = ("ecs", "reference", *ASSIGNMENT_COLUMNS)


@dataclass(frozen=True)
class Options:
    name: str | None
    engine: EngineChoice
    key_added: str | None
    store: str | None
    seed: Seed
    n_jobs: int | None
    progress: bool
    copy: bool
    pipeline: PipelineChoice = None
    random_state: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "random_state", validate_seed(self.seed))
        validate_pipeline(self.pipeline)
        validate_engine(self.engine)
        validate_store(self.store)
        resolve_thread_count(self.n_jobs)
        if self.name is not None:
            validate_name(self.name)


def validate_store(store: str | None) -> None:
    if store is not None:
        validate_choice("store", store, STORES)


def validate_name(name: str) -> None:
    validate_key("name", name)
    if name in _RESERVED_NAMES or name.startswith("run_") or is_control(name):
        raise ValueError(
            f"name={name!r} collides with a slot that scstab writes itself: "
            f"{quote_names(_RESERVED_NAMES)}, 'control', and names that start with 'control_' or "
            "'run_'. Choose another name=."
        )


def resolve_key(adata: AnnData, reference: str, key_added: str | None) -> str:
    key = format_default_key(str(reference)) if key_added is None else key_added
    validate_key("key_added", key)
    check_slots_free(adata, key, ResultType.STABILITY, [key], [key])
    return key
