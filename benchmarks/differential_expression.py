"""Check the differential expression test on ``ifnb``, with its published cell types as labels.

    python benchmarks/differential_expression.py null    # false discoveries
    python benchmarks/differential_expression.py r       # agreement; needs Rscript, limma and edgeR
    python benchmarks/differential_expression.py speed   # needs pylimma and pydeseq2

``--scored FILE`` reads the result of ``tl.stability`` from a file, and writes it if it is missing.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from common import cluster_cells, describe_machine, load_dataset

import scstab
from scstab._analyses.differential_expression.pseudobulk import (
    MAX_PRIOR_DFS,
    MIN_CELLS,
    PseudobulkTest,
    UntestableError,
)
from scstab._analyses.differential_expression.voom import (
    MIN_TOTAL_COUNT,
    compute_tmm_factors,
    fit_voom,
    select_genes,
)
from scstab._analyses.runs import adjust_p_values
from scstab._input.design import Design, read_design

DESIGN = {"sample": "sample", "condition": "condition"}
NULL_DESIGNS = [
    *(("ifnb", 4, 1, 1), ("ifnb", 2, 1, 1), ("ifnb", 4, 1, 2), ("ifnb", 4, 0.1, 1)),
    *(("ifnb", 4, 0.1, 2), ("pbmc3k", 4, 0.1, 1)),
]
"""Each dataset, with the arguments of ``draw_null_design``."""
R_SCRIPT = Path(__file__).parent.parent / "tests/analysis/voom.R"


def load_scored_cells(path: Path | None) -> AnnData:
    if path is not None and path.exists():
        return anndata.read_h5ad(path)
    adata = cluster_cells(load_dataset("ifnb"))
    scstab.tl.stability(adata, progress=False)
    if path is not None:
        adata.write_h5ad(path)
    return adata


def list_null_outcomes(adata: AnnData, design: Design) -> Iterator[list[bool]]:
    """Yield whether each variant of the test finds any gene, for each testable label."""
    testers = [
        PseudobulkTest(adata.layers["counts"], adata.var_names, design, test)
        for test in MAX_PRIOR_DFS
    ]
    for label in adata.obs["cell_type"].cat.categories:
        cells = (adata.obs["cell_type"] == label).to_numpy() & (design.codes >= 0)
        sums, cell_counts = testers[0].sum_counts(cells), testers[0].count_cells(cells)
        with suppress(UntestableError):
            results = [tester.test_sums(sums, cell_counts) for tester in testers]
            yield [(adjust_p_values(result.p) < 0.05).any() for result in results]


def draw_null_design(
    adata: AnnData, generator: np.random.Generator, size: int, fraction: float, condition_count: int
) -> Design:
    """Put ``size`` of 8 samples on one side in each true condition, with ``fraction`` of the cells.

    A dataset without donors has its cells assigned to 8 samples at random.
    """
    sides = np.concatenate([generator.permutation(8) < size for _ in range(2)])
    samples = pd.DataFrame({"side": pd.Categorical(sides), "true": np.repeat([0, 1], 8)})
    codes = generator.integers(8, size=adata.n_obs)
    if "donor" in adata.obs:
        conditions = adata.obs["condition"].array.codes ^ generator.integers(2)
        codes = adata.obs["donor"].array.codes + 8 * conditions
    is_kept = ~sides[codes] | (generator.random(adata.n_obs) < fraction)
    codes = np.where(is_kept & (codes < 8 * condition_count), codes, -1)
    return Design(codes, samples, "side", covariates=["true"])


def measure_null(trial_count: int) -> None:
    """Assign the samples to two sides at random, so that every discovery is false."""
    generator = np.random.default_rng(1)
    datasets = {name: load_dataset(name) for name in ("ifnb", "pbmc3k")}
    print("Label tests with any q < 0.05:", *MAX_PRIOR_DFS)
    for name, size, fraction, condition_count in NULL_DESIGNS:
        adata, outcomes = datasets[name], []
        # With a tenth of the cells, few labels can be tested.
        for _ in range(trial_count * (1 if fraction == 1 else 3)):
            design = draw_null_design(adata, generator, size, fraction, condition_count)
            outcomes += list_null_outcomes(adata, design)
        print(
            f"{name}, {size * condition_count} samples with {fraction:.0%} of their cells against "
            f"{(8 - size) * condition_count}, {len(outcomes):,} tests:",
            *(f"{share:.1%}" for share in np.mean(outcomes, axis=0)),
            flush=True,
        )


def sum_by_sample(
    adata: AnnData, cells: np.ndarray, design: Design
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the usable samples, and their sums, as a user's loop would."""
    codes = design.codes[cells]
    rows = design.select_samples(np.bincount(codes, minlength=len(design.samples)) >= MIN_CELLS)
    return rows, (codes == rows[:, None]).astype(float) @ adata.layers["counts"][cells]


def compare_with_r(adata: AnnData) -> None:
    for paired_by in (None, "donor"):
        design = read_design(adata, **DESIGN, paired_by=paired_by)
        scstab.tl.differential_expression(
            adata, **DESIGN, paired_by=paired_by, annotation="cell_type", test="voom"
        )
        table, errors = scstab.get.differential_expression(adata), []
        for label in table.index.unique("cluster"):
            rows, sums = sum_by_sample(adata, (adata.obs["cell_type"] == label).to_numpy(), design)
            with tempfile.TemporaryDirectory() as directory:
                pd.DataFrame(sums.T, adata.var_names).to_csv(f"{directory}/counts.csv")
                design.samples.iloc[rows].astype(str).radd("v").to_csv(f"{directory}/samples.csv")
                formula = "~ donor + condition" if paired_by else "~ condition"
                subprocess.run(["Rscript", R_SCRIPT, directory, formula], check=True)
                expected = pd.read_csv(f"{directory}/voom.csv", index_col=0)
            assert set(expected.index) == set(table.loc[label].index), label
            ours, matrices = table.loc[label].loc[expected.index], design.build_matrices(rows)
            fit = fit_voom(sums[:, select_genes(sums, matrices)], matrices)
            t = np.sign(fit.effects[:, 0]) * np.sqrt(fit.f)
            differences = ours["log2_fold"] - expected["logFC"], t - expected["t"]
            errors.append([abs(x).max() for x in (*differences, ours["q"] - expected["adj.P.Val"])])
        fold, t, q = np.max(errors, axis=0)
        print(
            f"paired_by={paired_by}: {len(errors)} labels, {len(table):,} tests, the same genes; "
            f"largest difference {fold:.1e} in log2_fold, {t:.1e} in t, {q:.1e} in q"
        )


def fit_pylimma(counts: np.ndarray, samples: pd.DataFrame, matrix: np.ndarray) -> None:
    import pylimma

    sizes = counts.sum(axis=1) * compute_tmm_factors(counts)  # pylimma has no TMM
    weighted = pylimma.voom(counts.T, matrix, sizes, adaptive_span=False)
    pylimma.e_bayes(pylimma.lm_fit(weighted, matrix))


def fit_pydeseq2(counts: np.ndarray, samples: pd.DataFrame, matrix: np.ndarray) -> None:
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    formula = "~" + " + ".join(samples.columns[::-1])
    samples = samples.astype(str)
    table = pd.DataFrame(counts.astype(int), samples.index).rename(columns=str)
    with warnings.catch_warnings(action="ignore"):
        dataset = DeseqDataSet(counts=table, metadata=samples, design=formula, quiet=True, n_cpus=1)
        dataset.deseq2()
        DeseqStats(dataset, ["condition", "stim", "ctrl"], quiet=True, n_cpus=1).summary()


def time_loop(adata: AnnData, design: Design, tests: pd.Index, fit: Callable[..., None]) -> float:
    """Return the CPU time to sum and fit the reference's genes in each label and run."""
    labels = adata.obs["cell_type"]
    partitions = scstab.get.partitions(adata, annotation="cell_type", controls=True)
    genes = scstab.get.differential_expression(adata)
    start = time.process_time()
    for label, run in tests:
        cells = (partitions[run].fillna(labels) == label).to_numpy()
        rows, sums = sum_by_sample(adata, cells, design)
        if (matrices := design.build_matrices(rows)) is not None:
            sums = sums[:, adata.var_names.isin(genes.loc[label].index)]
            fit(
                sums[:, sums.sum(axis=0) >= MIN_TOTAL_COUNT],
                design.samples.iloc[rows],
                matrices.full,
            )
    return time.process_time() - start


def measure_speed(adata: AnnData) -> None:
    """Compare CPU times on one core. Each loop is timed on a sample of the tests, and scaled."""
    print(describe_machine())
    scstab.tl.differential_expression(adata, **DESIGN)  # imports what the call needs
    for paired_by in (None, "donor"):
        design, seconds = read_design(adata, **DESIGN, paired_by=paired_by), []
        for _ in range(3):
            start = time.process_time()
            scstab.tl.differential_expression(
                adata, **DESIGN, paired_by=paired_by, annotation="cell_type", n_jobs=1
            )
            seconds.append(time.process_time() - start)
        tests = scstab.get.differential_expression(adata, by="run").query("tested").index
        duration = f"{min(seconds):.2f} to {max(seconds):.2f} s"
        print(f"paired_by={paired_by}: {len(tests)} tests in {duration}")
        for fit, sample_size in ((fit_pylimma, 40), (fit_pydeseq2, 8)):
            sampled = tests[((np.arange(sample_size) + 0.5) * len(tests) / sample_size).astype(int)]
            time_loop(adata, design, tests[:1], fit)  # imports the library
            total = time_loop(adata, design, sampled, fit) * len(tests) / sample_size
            print(
                f"  {fit.__name__[4:]}: {total:.0f} s, scaled from {sample_size} tests; "
                f"{total / max(seconds):.0f}× to {total / min(seconds):.0f}×"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["null", "r", "speed"])
    parser.add_argument("--scored", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    if options.part == "null":
        measure_null(options.trials)
    else:
        {"r": compare_with_r, "speed": measure_speed}[options.part](
            load_scored_cells(options.scored)
        )


if __name__ == "__main__":
    main()
