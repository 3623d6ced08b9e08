"""The datasets with known labels, on which the rules for merging and choosing are measured.

Set SCSTAB_CACHE to a directory to preprocess each dataset only once.
"""

import os
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.metrics import adjusted_rand_score

DEVELOPMENT = {
    "mixology_5cl": "cell_line",
    "rnamix": "mixture",
    "pbmc3k": "cell_type",
    "zheng_mix8": "celltype",
    "paul15": "celltype",
    "ifnb": "cell_type",
    "synovium_harmony": "celltype",
    "scconvert_pbmc_demo": "seurat_annotations",
}
"""The column of known labels, by dataset. The rules were chosen on these."""
HELD_OUT = {
    "zheng_sorted": "celltype",
    "endocrine": "celltype",
    "cytof_160k": "celltype",
    "anndata06_pbmc68k_reduced": "bulk_labels",
}
"""These were measured only after the rules were fixed."""
LABEL_COLUMNS = DEVELOPMENT | HELD_OUT
WITHOUT_COUNTS = (
    "synovium_harmony",
    "scconvert_pbmc_demo",
    "cytof_160k",
    "anndata06_pbmc68k_reduced",
)
"""These have one representation, whatever ``scaled`` is."""
CYTOF_CELL_COUNT = 5_000


def read_dataset(name: str) -> AnnData:
    adata = anndata.read_h5ad(next(Path(os.environ["SCSTAB_DATA"]).rglob(f"{name}.h5ad")))
    return adata[adata.obs["demuxlet_cls"] == "SNG"].copy() if name == "mixology_5cl" else adata


def compute_pca(counts: AnnData, *, scaled: bool) -> np.ndarray:
    """Return 50 components of 2,000 scaled variable genes, or 30 of the unscaled ones."""
    adata = counts.copy()
    sc.pp.normalize_total(adata, target_sum=1e4 if scaled else None)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars), subset=True)
    if scaled:
        sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=min(50 if scaled else 30, adata.n_obs - 1))
    return adata.obsm["X_pca"]


def _prepare_dataset(name: str, scaled: bool) -> AnnData:
    adata = read_dataset(name)
    if name == "cytof_160k":
        labelled = np.flatnonzero(adata.obs["celltype"].notna())
        adata = adata[np.random.default_rng(0).choice(labelled, CYTOF_CELL_COUNT, replace=False)]
        adata = adata.copy()
        sc.pp.pca(adata, n_comps=30)
    elif "X_pca" not in adata.obsm:
        adata.obsm["X_pca"] = compute_pca(adata, scaled=scaled)
    if name == "ifnb":
        sc.pp.harmony_integrate(adata, batch="obs.condition", out="obsm.X_pca_harmony", rng=0)
    coordinates = adata.obsm.get("X_pca_harmony", adata.obsm["X_pca"])
    obs = adata.obs[[LABEL_COLUMNS[name]]].set_axis(["known"], axis=1)
    prepared = AnnData(obs=obs, obsm={"X_pca": np.asarray(coordinates, np.float32)})
    sc.pp.neighbors(prepared, use_rep="X_pca")
    return prepared


def load_labelled(name: str, *, scaled: bool = True) -> AnnData:
    """Return ``obs["known"]``, ``obsm["X_pca"]`` (after Harmony, if any) and the default graph."""
    scaled = scaled or name in WITHOUT_COUNTS
    if "SCSTAB_CACHE" not in os.environ:
        return _prepare_dataset(name, scaled)
    path = Path(os.environ["SCSTAB_CACHE"]) / f"labelled_{name}{'' if scaled else '_unscaled'}.h5ad"
    if not path.exists():
        _prepare_dataset(name, scaled).write_h5ad(path)
    return anndata.read_h5ad(path)


def compute_known_ari(adata: AnnData, labels: pd.Series) -> float:
    """Return the ARI between ``labels`` and the known labels, over the cells that have one."""
    is_labelled = adata.obs["known"].notna()
    return adjusted_rand_score(adata.obs["known"][is_labelled], labels[is_labelled])
