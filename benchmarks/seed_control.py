"""Compare each cluster's recovery rate in the seed control with its rate over scanpy's seeds.

The seed control has few runs, so it is repeated under many values of ``random_state``. The column
``n_below_half`` counts those under which most control runs fail to recover the cluster.

python benchmarks/seed_control.py
"""

import pandas as pd
from anndata import AnnData
from anndata.acc import A
from common import add_leiden, cluster_cells, load_dataset

import scstab
from scstab._results.recovery import MIN_JACCARD

SCANPY_SEED_COUNT, RANDOM_STATE_COUNT = 200, 100


def compute_scanpy_rates(adata: AnnData) -> pd.Series:
    """Return each cluster's recovery rate over reruns of ``sc.tl.leiden``."""
    jaccards = []
    for seed in range(1, SCANPY_SEED_COUNT + 1):
        labels = add_leiden(adata, rng=seed, out=A.obs["rerun"]).obs["rerun"]
        jaccards.append(scstab.metrics.best_jaccard(adata.obs["leiden"], labels))
    return (pd.DataFrame(jaccards) >= MIN_JACCARD).mean()


def compute_control_rates(adata: AnnData) -> pd.DataFrame:
    """Return ``control_recovery_rate``, with a row per ``random_state``."""
    rates = []
    for random_state in range(RANDOM_STATE_COUNT):
        scored = scstab.tl.seed(
            adata, "leiden", random_state=random_state, progress=False, copy=True
        )
        rates.append(scstab.get.clusters(scored, by="cluster")["control_recovery_rate"])
    return pd.DataFrame(rates)


def main() -> None:
    adata = cluster_cells(load_dataset("pbmc3k"))
    control_rates = compute_control_rates(adata)
    columns = {
        "scanpy": compute_scanpy_rates(adata),
        "control_mean": control_rates.mean(),
        "control_min": control_rates.min(),
        "control_max": control_rates.max(),
        "n_below_half": (control_rates < 0.5).sum(),
    }
    print(pd.DataFrame(columns).round(3))


if __name__ == "__main__":
    main()
