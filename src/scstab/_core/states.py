"""The states that results store and tables show. Their values are part of the stored format."""

from collections.abc import Iterable
from enum import StrEnum

CELL_SCORES = ("rand", "ecs")
CONTROL = "control"
"""The name of the usual control, and the prefix of every other's."""
EXTERNAL_ENGINE = "user"
"""The engine of a partition that was made elsewhere."""


class ResultType(StrEnum):
    """The kind of result under a key of ``.uns``."""

    STABILITY = "stability"
    SNC = "snc"
    SWEEP = "sweep"
    GRID_SEARCH = "grid_search"
    BOUNDARIES = "boundaries"


class PerturbationKind(StrEnum):
    """The tool that made a set of runs. Unlike the perturbation's name, users cannot choose it."""

    RESOLUTION = "resolution"
    REPRESENTATION = "representation"
    SUBSAMPLE = "subsample"
    N_NEIGHBORS = "n_neighbors"
    SEED = "seed"
    INTEGRATION_SEED = "integration_seed"
    LEAVE_OUT = "leave_out"
    THIN_COUNTS = "thin_counts"
    VARY = "vary"
    COMPARE = "compare"


class Coordinates(StrEnum):
    """How the runs of a perturbation obtained their coordinates."""

    STORED = "stored"
    RERUN = "rerun"
    """From the stages that the result stores."""
    FUNCTION = "function"
    """From one function of the user's, as with ``embed=``."""


class Reproduction(StrEnum):
    """How closely a rerun with nothing changed reproduces the reference, worst first."""

    NO = "no"
    APPROXIMATELY = "approximately"
    EXACTLY = "exactly"
    NOT_CHECKED = "not checked"


class Source(StrEnum):
    """The origin of a recipe parameter."""

    RECORDED = "recorded"
    """Read from the record of the tool that made the labels."""
    INFERRED = "inferred"
    """Derived from stored values, such as the edge lengths of the graph."""
    FITTED = "fitted"
    """Found by a search for the value that best explains the labels."""
    STATED = "stated"
    """Passed by the user."""
    ASSUMED = "assumed"
    """A default that the data neither confirms nor contradicts."""


class GraphMethod(StrEnum):
    """The kinds of graph that the kernels build from coordinates."""

    UMAP = "umap"
    GAUSS = "gauss"
    JACCARD = "jaccard"
    PHENOGRAPH = "phenograph"
    SNN = "snn"
    BBKNN = "bbknn"


class Outcome(StrEnum):
    """What happened to one reference cluster in one run."""

    RECOVERED = "recovered"
    """The Jaccard index with its match reaches ``min_jaccard``."""
    SPLIT = "split"
    """It lost more cells than it gained, mostly to a new cluster."""
    MERGED = "merged"
    """One cluster of the run has most of its cells and most of its partner's."""
    SHIFTED = "shifted"
    """Its boundary with its partner moved."""
    ABSENT = "absent"
    """The run has none of its cells."""


class Cause(StrEnum):
    """Why a cluster is not recovered in some runs of one perturbation."""

    PERTURBATION = "perturbation"
    """Its recovery rate is more than ``margin`` below that of a control that mostly recovers it."""
    SEED = "seed"
    """Another seed alone fails to recover it too."""
    RECIPE = "recipe"
    """The recipe, or the user's function, does not reproduce the reference at all."""
    SINGLE_GROUP = "single_group"
    """All of its cells belong to one left-out group."""
    UNDETERMINED = "undetermined"
    """There is no control, or too few runs fail to tell."""


class Separation(StrEnum):
    """Whether a density minimum lies between two adjacent clusters."""

    SEPARATED = "separated"
    NOT_SEPARATED = "not separated"
    TOO_FEW_CELLS = "too few cells"


class Store(StrEnum):
    """The slot that holds a result's partitions."""

    OBS = "obs"
    OBSM = "obsm"


def is_control(perturbation: str) -> bool:
    return perturbation == CONTROL or perturbation.startswith(f"{CONTROL}_")


def get_worst_reproduction(reproductions: Iterable[str]) -> Reproduction:
    states = set(reproductions)
    return next((state for state in Reproduction if state in states), Reproduction.NOT_CHECKED)
