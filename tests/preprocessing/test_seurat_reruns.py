"""The default call on two Seurat analyses, against Seurat's own reruns on subsamples."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score
from support import NO_PROGRESS, get_data_path, read_dataset

import scstab


def compute_best_jaccards(labels, clusters):
    table = pd.crosstab(labels, clusters)
    unions = np.add.outer(table.sum(axis=1).to_numpy(), table.sum(axis=0).to_numpy()) - table
    return (table / unions).max(axis=1)


@pytest.mark.parametrize("name", ["pbmc3k", "ifnb_harmony"])
def test_subsamples_agree_with_reruns_of_seurat(name):
    adata = read_dataset(f"seurat/{name}")
    labels = adata.obs["seurat_clusters"].astype(str)
    table = pd.read_csv(get_data_path(f"seurat/{name}_reruns.csv.gz"), index_col=0)
    reruns = [(labels[column.dropna().index], column.dropna()) for _, column in table.items()]
    scstab.tl.subsample(adata, "seurat_clusters", **NO_PROGRESS)

    actual_ari = scstab.get.runs(adata).query("perturbation == 'subsample'")["ari"].mean()
    expected_ari = np.mean([adjusted_rand_score(*rerun) for rerun in reruns])
    assert actual_ari == pytest.approx(expected_ari, abs=0.04)
    rates = pd.DataFrame([compute_best_jaccards(*rerun) >= 0.75 for rerun in reruns]).mean()
    expected_verdicts = rates[(rates >= 0.9) | (rates <= 0.5)] >= 0.9
    clusters = scstab.get.clusters(adata, by="cluster").rename(index=str)
    assert clusters["reproducible"][expected_verdicts.index].tolist() == expected_verdicts.tolist()
