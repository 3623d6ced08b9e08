"""`stored_keys` lists exactly the keys that the tools store."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import stored_keys
from support import NO_PROGRESS, add_leiden, add_neighbors

import scstab
from scstab._analyses import ANALYSES
from scstab._io.schema import ORIGIN_FIELDS


def list_paths(value, declared, prefix=()):
    """Return the path of every key in `value`, with ANY_NAME where `declared` has it."""
    if not isinstance(value, Mapping | pd.DataFrame):
        return set()
    paths = set()
    for key, item in value.items():
        name = stored_keys.ANY_NAME if stored_keys.ANY_NAME in declared else key
        paths |= {(*prefix, name)} | list_paths(item, declared.get(name, {}), (*prefix, name))
    return paths


def declare_stability_keys():
    """Return the keys of a stability result with those of every analysis."""
    declared = dict(stored_keys.ENTRY_KEYS["stability"])
    for analysis in ANALYSES:
        for path in analysis.stored_keys:
            branch = declared.setdefault(analysis.name, deepcopy(stored_keys.ANALYSIS_KEYS))
            for key in path.split("/"):
                branch = branch.setdefault(key, {})
    return declared


def test_stored_keys_equal_declared_keys(counts):
    restriction = ("leiden", ["0", "1"])
    add_leiden(counts, restrict_to=restriction)
    counts.var["symbol"] = counts.var_names
    scstab.tl.set_reference(counts, "leiden_R", restrict_to=restriction)
    settings = {"sample": "donor", "qc": "population", "layer": "counts", "gene_symbols": "symbol"}
    scstab.tl.boundaries(counts, "leiden_R", **settings)
    scstab.tl.stability(counts, "leiden_R", perturbations="n_neighbors", **NO_PROGRESS)
    cells = np.arange(counts.n_obs)
    design = {
        "sample": cells % 12,
        "stage": cells % 3,
        "pair": cells % 12 // 3,
        "age": cells % 12 % 5,
    }
    counts.obs = counts.obs.assign(**design)
    scstab.tl.differential_expression(
        counts,
        sample="sample",
        condition="stage",
        groups=[0, 1, 2],
        paired_by="pair",
        covariates="age",
        annotation="population",
        min_cells=1,
        gene_symbols="symbol",
    )
    scstab.tl.markers(counts, annotation="population", gene_symbols="symbol")
    scstab.tl.snc(counts, local=True, n_draws=5)
    scstab.tl.resolution_sweep(
        counts, resolutions=[0.5, 1], restrict_to=restriction, margin=0.1, n_runs=2, **NO_PROGRESS
    )
    grid = {"n_pcs": 5, "n_neighbors": 15, "n_top_genes": 100, "n_clusters": 4, "n_runs": 2}
    scstab.tl.grid_search(counts, batch="donor", annotation="population", **grid, **NO_PROGRESS)
    entries = [entry for entry in counts.uns.values() if "kind" in entry.get("params", {})]
    stored = {entry["params"]["kind"]: entry for entry in entries} | {
        "references": counts.uns["scstab_references"]
    }
    declared = {
        **stored_keys.ENTRY_KEYS,
        "references": {stored_keys.ANY_NAME: stored_keys.SAVED_REFERENCE_KEYS},
    }
    declared["stability"] = declare_stability_keys()
    stored_paths, declared_paths = list_paths(stored, declared), list_paths(declared, declared)

    assert stored_paths <= declared_paths
    # These records have optional keys, which the calls above do not all produce.
    optional = {"fingerprints", "recipe", "recipe_source", "skipped", "restrict_to"}
    required = {path for path in declared_paths if optional.isdisjoint(path[:-1])}
    required -= {("boundaries", "params", "slots", slot) for slot in ("obs", "obsm")}
    required -= {("stability", "boundaries", "params", name) for name in ("annotation", *settings)}
    assert {path for path in required if {"steps", "origin"}.isdisjoint(path)} <= stored_paths


def test_stored_keys_of_label_origin_equal_declared_keys(counts):
    counts.obs["leiden_copy"] = counts.obs["leiden"]
    counts.uns["leiden_copy"] = {"params": {"resolution": 9.0}}
    counts.obs["type"] = np.where(counts.obs["leiden"] == "0", "B", "T")
    counts.obs.loc[counts.obs_names[:3], "type"] = "doublet"
    with pytest.warns(UserWarning, match="equally well.*3 cells"):
        scstab.tl.set_reference(counts, "type")
    assert set(counts.uns["scstab_references"]["type"]["origin"]) == set(ORIGIN_FIELDS)


def test_stored_keys_of_steps_are_declared(counts):
    subset = counts[counts.obs["leiden"].isin(["0", "1"])].copy()
    sc.pp.pca(subset, n_comps=5)
    add_leiden(add_neighbors(subset), resolution=0.2)
    labels = counts.obs["leiden"].astype(object)
    labels.update("subtype " + subset.obs["leiden"].astype(str))
    counts.obs["final"] = labels
    scstab.tl.set_reference(counts, "final", steps=["leiden", (subset, "leiden")])
    scstab.tl.subsample(counts, "final", n_runs=2, **NO_PROGRESS)
    for stored, declared in (
        (counts.uns["scstab_references"]["final"], stored_keys.SAVED_REFERENCE_KEYS),
        (counts.uns["final_stability"], stored_keys.ENTRY_KEYS["stability"]),
    ):
        stored_paths = list_paths(stored, declared)
        assert any("steps" in path and "recipe" in path for path in stored_paths)
        assert stored_paths <= list_paths(declared, declared)


def test_every_recipe_parameter_is_declared():
    assert set(scstab.Recipe()) == set(stored_keys.RECIPE_KEYS)
