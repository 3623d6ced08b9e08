"""The tuned constants of recipe recovery, as measured by ``benchmarks/recipe_recovery.py``."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """A z-score is a difference between two misfits, in standard errors."""

    # The tests of a candidate.
    rerun_count: int = 4
    z_score: float = 2
    """The z-score at which two misfits differ."""
    weak_z_score: float = 1
    """The same for a fitted recipe, or for a stored graph whose reruns disagree with the labels."""
    resolution_z_score: float = 3
    """The same where another resolution would replace a recorded one."""
    recorded_misfit_margin: float = 0.15
    """The tolerance on the labels' misfit minus the reruns', for a recorded recipe."""
    fitted_misfit_margin: float = 0.1
    typical_misfit_ratio: float = 1.1
    """The ratio of the labels' misfit to the reruns' up to which the labels resemble a rerun."""
    max_join_ratio: float = 1.25
    """Two clusters may gain modularity by joining at up to this multiple of the resolution."""
    other_objective_ratio: float = 10
    """If two gain at this multiple, the quality function was not modularity."""
    max_split_gain: float = 0.01
    """The modularity that a cluster may gain by splitting; twice that if reruns are no finer."""
    min_merge_loss: float = 0.002
    """The gain above which named labels of a modified object are taken to merge clusters."""
    ari_margin: float = 0.1
    """The tolerance on the minimum ARI between reruns minus their median ARI with the labels."""
    min_ari: float = 0.2
    same_partition_ari: float = 0.98
    """The median ARI at which reruns reproduce the labels, whatever the misfit."""
    min_boundary_cells: int = 100
    """The number of boundary cells below which the misfit cannot identify a graph."""
    max_replay_misfit: float = 0.45
    """Above this misfit only scanpy's own record, of an unmodified object, is replayed."""
    max_replay_seconds: float = 5
    """The estimated cost up to which ``"auto"`` replays the record of an overwritten column."""

    # The ranking of candidates.
    identification_z_score: float = 1.25
    """The z-score at which the labels prefer one value of a parameter to another."""
    misfit_penalty: float = 2
    """The ARI that is subtracted from a recipe's score for each unit of misfit."""
    unusual_recipe_penalty: float = 0.05
    """For clusters that gain by joining, or for Leiden with its tool's other edge weighting."""
    unusual_louvain_weights_penalty: float = 0.01
    default_preference: float = 0.03
    """The advantage of defaults: in ARI between top candidates, and in misfit for a usual k."""
    usual_n_neighbors: tuple[int, int] = (10, 50)
    ari_tie: float = 0.005
    max_top_candidates: int = 4

    # The search, and its failure.
    search_cell_count: int = 4_000
    """The approximate number of cells on which graphs are compared."""
    max_scanned_cells: int = 200_000
    """The number of cells times the number of further ``n_pcs`` values that are scanned."""
    max_membership_ari: float = 0.8
    """Above this ARI between its row maxima and the labels, a matrix is derived from them."""
    severe_neighbor_loss: float = 0.25
    """The fraction of removed neighbours above which an error names subsetting as the cause."""

    # Numerical tolerances.
    modularity_tolerance: float = 1e-6
    coordinate_tolerance: float = 1e-3


THRESHOLDS = Thresholds()
