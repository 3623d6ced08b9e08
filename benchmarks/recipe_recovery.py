"""How often the recipe of a real clustering is recovered. With --speed, what fitting one costs.

    python benchmarks/recipe_recovery.py [--datasets NAME ...] [--trials NAME ...] [--seeds N ...]

Each trial counts the warnings and errors of what every tool calls first. Where cells were dropped,
it counts those of all of stability(), whose controls may warn too. Seeds 0 to 7 shaped the method.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from common import (
    cluster_cells,
    compile_kernels,
    describe_machine,
    get_representation_key,
    load_dataset,
    measure_median_seconds,
)
from recipe_cases import DATASETS, Case, iterate_cases
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import scstab
from scstab._execute.engines import FAST_ENGINE
from scstab._execute.runner import execute_runs
from scstab._runs.reference import Reference
from scstab._runs.runs import make_unchanged_run
from scstab.tl._labels import resolve_reference

Scores = Iterator[tuple[str, bool]]


class Recovery(NamedTuple):
    reference: Reference | None
    """``None`` if recovery raised an error."""
    n_warnings: int
    ari: float = np.nan
    """The median, between the labels and five new reruns."""


def recover_reference(
    adata: AnnData, name: str, engine: str = "auto", *, rerun: bool = False, scored: bool = False
) -> Recovery:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            if scored:  # which saves the reference, so that the next line warns no more
                scstab.tl.stability(adata, name, snc=False, n_jobs=1, progress=False)
            reference, dataset, _ = resolve_reference(adata, name, engine, 1)
        except ValueError:
            return Recovery(None, 0)
    if not rerun:
        return Recovery(reference, len(caught))
    recipe = replace(reference.recipe, n_iterations=2)
    runs = [make_unchanged_run(replace(recipe, random_state=seed)) for seed in range(101, 106)]
    reruns = execute_runs(runs, FAST_ENGINE, dataset).values()
    ari = np.median([adjusted_rand_score(reference.labels.codes, codes) for codes in reruns])
    return Recovery(reference, len(caught), float(ari))


def check_unmodified(case: Case, engines: tuple[str, ...] = ("auto", "fast")) -> Scores:
    for engine in engines:
        reference, n_warnings, _ = recover_reference(case.make_adata(), case.name, engine)
        is_silent = reference is not None and not n_warnings
        yield f"Unmodified, engine={engine}: runs with no warning", is_silent


def check_exact_replay(case: Case) -> Scores:
    """Replay every case, which costs as much as its clustering did."""
    return check_unmodified(case, ("exact",))


def check_without_records(case: Case) -> Scores:
    adata = case.make_adata()
    if case.clusterer == "louvain" or adata.obsm[case.truth["use_rep"]].shape[1] != 50:
        return
    true = recover_reference(adata, case.name, "fast", rerun=True)
    adata.uns.clear()
    adata.obsp.clear()
    reference, _, ari = recover_reference(adata, case.name, rerun=True)
    yield "No .uns or .obsp: runs", reference is not None
    yield "No .uns or .obsp: reruns within 0.05 ARI of the true recipe's", ari >= true.ari - 0.05
    if case.resolution >= 0.5:
        recipe = dict(reference.recipe) if reference else dict.fromkeys(case.truth, np.nan)
        prefix = "No .uns or .obsp, resolution 0.5 or more:"
        yield f"{prefix} n_pcs exactly", recipe["n_pcs"] == case.truth["n_pcs"]
        for parameter in ("n_neighbors", "resolution"):
            ratio = recipe[parameter] / case.truth[parameter]
            yield f"{prefix} {parameter} within a factor of 1.5", 1 / 1.5001 < ratio < 1.5001


def check_subset(case: Case) -> Scores:
    adata = case.make_adata()
    # Low-quality cells are adjacent, as in real data.
    depth = adata.obsm[case.truth["use_rep"]][:, 0]
    quality = depth / depth.std() + np.random.default_rng(case.seed).normal(size=adata.n_obs)
    kept = {"5% dropped by QC": quality > np.quantile(quality, 0.05)}
    if adata.obs[case.name].nunique() > 3:
        kept["One lineage kept"] = _select_lineage(adata, case.name)
    for modification, cells in kept.items():
        yield from _score_detection(
            modification, case, recover_reference(adata[cells].copy(), case.name, scored=True)
        )


def check_replaced_graph(case: Case) -> Scores:
    for graph, modification in (
        ("other_k", "Another k"),
        ("other_space", "Another representation"),
    ):
        recovery = recover_reference(case.make_adata(graph), case.name, rerun=True)
        yield from _score_detection(modification, case, recovery)
        is_harmless = recovery.n_warnings or (
            recovery.ari
            >= recover_reference(case.make_adata(), case.name, "fast", rerun=True).ari - 0.05
        )
        yield (
            f"{modification}: warned, or reruns within 0.05 ARI of the true recipe's",
            bool(is_harmless),
        )


def _score_detection(modification: str, case: Case, recovery: Recovery) -> Scores:
    """Score a modified object. One whose rerun returns identical labels needs no warning."""
    reference = recovery.reference
    is_same = reference is not None and reference.ari == 1 and not recovery.n_warnings
    yield (
        f"{modification}: one warning, or identical labels",
        is_same or recovery.n_warnings == 1,
    )
    parameters = reference.parameters if reference else {}
    recorded = [
        parameter
        for parameter in case.truth
        if parameter in parameters and parameters[parameter].source == "recorded"
    ]
    used = all(parameters[parameter].value == case.truth[parameter] for parameter in recorded)
    yield (
        f"{modification}: every `recorded` value is true, or identical labels",
        used or is_same,
    )


def _compute_connectivity(adata: AnnData, name: str) -> np.ndarray:
    """Return the total edge weight between each pair of clusters."""
    codes = adata.obs[name].cat.codes.to_numpy()
    members = sparse.csr_matrix((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    return (members.T @ adata.obsp["connectivities"] @ members).toarray()


def _select_lineage(adata: AnnData, name: str) -> np.ndarray:
    """Return a mask of the largest cluster and its closest ones: a third of all, or two."""
    connectivity, codes = _compute_connectivity(adata, name), adata.obs[name].cat.codes.to_numpy()
    closest = np.argsort(-connectivity[np.bincount(codes).argmax()])
    return np.isin(codes, closest[: max(2, len(connectivity) // 3)])


def check_manual_merge(case: Case) -> Scores:
    """Merge the two most connected of the four largest clusters."""
    adata = case.make_adata()
    column, connectivity = adata.obs[case.name], _compute_connectivity(adata, case.name)
    if len(connectivity) < 3:
        return
    largest = np.argsort(-np.bincount(column.cat.codes))[:4]
    pair = max(combinations(largest, 2), key=lambda pair: connectivity[pair])
    kept, removed = sorted(column.cat.categories[list(pair)], key=int)
    adata.obs[case.name] = column.astype(str).replace(removed, kept).astype("category")
    reference, n_warnings, _ = recover_reference(adata, case.name)
    yield "Two large clusters merged manually: warning or error", not reference or n_warnings > 0


def check_kmeans(case: Case) -> Scores:
    """Clusters count as adjacent if over 1% of the edges' weight lies between them."""
    adata = case.make_adata()
    connectivity = _compute_connectivity(adata, case.name)
    are_adjacent = np.trace(connectivity) < 0.99 * connectivity.sum()
    if case.clusterer == "igraph" and are_adjacent:
        coordinates = adata.obsm[case.truth["use_rep"]][:, : case.truth["n_pcs"]]
        codes = KMeans(len(connectivity), n_init=3, random_state=case.seed).fit_predict(coordinates)
        adata.obs["kmeans"] = pd.Categorical(codes.astype(str))
        yield (
            "k-means with adjacent clusters: error",
            recover_reference(adata, "kmeans").reference is None,
        )


TRIALS: dict[str, Callable[[Case], Scores]] = {
    "unmodified": check_unmodified,
    "exact_replay": check_exact_replay,
    "without_records": check_without_records,
    "subset": check_subset,
    "replaced_graph": check_replaced_graph,
    "manual_merge": check_manual_merge,
    "kmeans": check_kmeans,
}


def run_trials(
    datasets: list[str], trials: list[str], seeds: list[int], cache_directory: Path
) -> pd.DataFrame:
    rows = [
        (*case[:4], question, passed)
        for case in iterate_cases(datasets, seeds, cache_directory)
        for trial in trials
        for question, passed in TRIALS[trial](case)
    ]
    return pd.DataFrame(rows, columns=[*Case._fields[:4], "question", "passed"])


def print_table(scores: pd.DataFrame) -> None:
    def format_tally(subset: pd.DataFrame) -> str:
        passed = subset["passed"]
        if passed.empty:
            return ""
        # Rounded down, so that 100% means all.
        return f"{passed.sum()} of {len(passed)} ({100 * passed.sum() // len(passed)}%)"

    print("| Case and outcome | All | igraph | leidenalg | Louvain |")
    print("|---|--:|--:|--:|--:|")
    for question, rows in sorted(scores.groupby("question"), key=lambda group: group[0]):
        groups = [rows]
        groups += [rows[rows["clusterer"] == name] for name in ("igraph", "leidenalg", "louvain")]
        print(f"| {question} | {' | '.join(map(format_tally, groups))} |")


def print_speed(repeats: int) -> None:
    """Time a fit from labels and coordinates, whose last fifth of columns was not clustered."""
    compile_kernels()
    print(describe_machine())
    print('| Data | Fitting | `stability(engine="fast")` | Ratio | Target | n_pcs found |')
    print("|---|--:|--:|--:|--:|--:|")
    for name in ("melanoma_16k", "cytof_160k"):
        print(f"| `{name}` | {' | '.join(_time_fitting(load_dataset(name), repeats))} |")


def _time_fitting(source: AnnData, repeats: int) -> list[str]:
    coordinates = np.asarray(source.obsm[get_representation_key(source)])
    n_pcs = round(0.8 * coordinates.shape[1])
    clustered = cluster_cells(AnnData(obs=source.obs[[]], obsm={"X_pca": coordinates[:, :n_pcs]}))
    stripped = AnnData(obs=clustered.obs, obsm={"X_pca": coordinates})
    resolved: list[Any] = []
    fitting = measure_median_seconds(
        lambda adata: resolved.append(resolve_reference(adata, "leiden", "auto", None)),
        stripped.copy,
        repeats,
    )
    scoring = measure_median_seconds(
        lambda adata: scstab.tl.stability(adata, engine="fast", progress=False),
        clustered.copy,
        repeats,
    )
    ratio, fitted = fitting / scoring, resolved[0].reference.recipe.n_pcs
    return [f"{fitting:.2f} s", f"{scoring:.2f} s", f"{ratio:.1f}", "3", f"{fitted} of {n_pcs}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(DATASETS))
    parser.add_argument("--trials", nargs="+", default=list(TRIALS), choices=list(TRIALS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[8, 9, 10, 11])
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "scstab-recipes"))
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.speed:
        print_speed(options.repeats)
    else:
        print_table(run_trials(options.datasets, options.trials, options.seeds, options.cache))


if __name__ == "__main__":
    main()
