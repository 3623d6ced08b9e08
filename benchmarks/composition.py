"""Measure the error rate, power and speed of the composition test.

Usage: ``python benchmarks/composition.py [ROW ...]``.
The row ``speed`` needs ``--previous``, the ``src`` directory of the version to compare with.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import common
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

ALPHA = 0.05
MAX_ERROR_RATE = 0.07
SIMULATED_SHARES = np.array([80, 250, 200, 150, 100, 80, 50, 40, 25, 15, 7, 3]) / 1000
PUBLIC_CALL_TRIALS = 3
PERMUTATION_COUNT = 50_000
LEIDEN_SEED_COUNT = 5

type DrawCounts = Callable[[np.random.Generator], np.ndarray]


class Scenario(NamedTuple):
    name: str
    draw_counts: DrawCounts
    """Returns one trial's samples × clusters table, with its rows in the order of ``samples``."""
    samples: pd.DataFrame
    """Has ``condition``, and optionally ``donor`` and covariates."""

    @property
    def design_options(self) -> dict[str, Any]:
        covariates = list(self.samples.columns.difference(["condition", "donor"]))
        paired_by = "donor" if "donor" in self.samples else None
        return {"paired_by": paired_by, "covariates": covariates or None}


@cache
def load_clustered(name: str) -> AnnData:
    return common.cluster_cells(common.load_dataset(name))


@cache
def count_cells(name: str) -> np.ndarray:
    obs = load_clustered(name).obs
    return pd.crosstab(obs["sample"], obs["leiden"]).to_numpy()


def build_samples(*group_sizes: int, **columns: Any) -> pd.DataFrame:
    conditions = np.repeat(list("abc")[: len(group_sizes)], group_sizes)
    return pd.DataFrame({"condition": conditions, **columns})


def build_pairs(pair_count: int, group_count: int = 2) -> pd.DataFrame:
    donors = np.tile(np.arange(pair_count), group_count)
    return build_samples(*[pair_count] * group_count, donor=donors)


def permute_samples(name: str, samples: pd.DataFrame, depth: float = 1) -> DrawCounts:
    """Assign real samples at random. Those of condition b keep the fraction ``depth`` of cells."""
    fractions = np.where(samples["condition"] == "b", depth, 1)[:, None]
    return lambda rng: rng.binomial(rng.permutation(count_cells(name))[: len(samples)], fractions)


def swap_within_donors(rng: np.random.Generator) -> np.ndarray:
    """Swap the two samples of each donor of ``ifnb`` at random."""
    pairs = [rng.permutation(pair) for pair in count_cells("ifnb").reshape(8, 2, -1)]
    return np.concatenate(np.swapaxes(pairs, 0, 1))


def simulate_counts(
    samples: pd.DataFrame, concentration: float, *, depth: float = 1, fold: float = 1
) -> DrawCounts:
    """Draw Dirichlet-multinomial samples of about 1,000 cells.

    In condition b, the first cluster's share is multiplied by ``fold``, and the cell count by
    ``depth``. Each donor, and each unit of ``age``, has its own effect on the log shares.
    """
    is_b = (samples["condition"] == "b").to_numpy()
    changed_share = fold * SIMULATED_SHARES[0]
    other_shares = SIMULATED_SHARES[1:] * (1 - changed_share) / SIMULATED_SHARES[1:].sum()
    expected = np.where(is_b[:, None], np.r_[changed_share, other_shares], SIMULATED_SHARES)

    def draw_counts(rng: np.random.Generator) -> np.ndarray:
        log_effects = np.zeros(expected.shape)
        if "donor" in samples:
            log_effects += rng.normal(0, 0.7, expected.shape)[samples["donor"]]
        if "age" in samples:
            log_effects += np.outer(samples["age"], rng.normal(0, 0.3, len(SIMULATED_SHARES)))
        means = expected * np.exp(log_effects)
        shares = [rng.dirichlet(concentration * row / row.sum()) for row in means]
        totals = rng.lognormal(np.log(1000), 0.5, len(samples)) * np.where(is_b, depth, 1)
        return rng.multinomial(totals.astype(int), shares)

    return draw_counts


def list_null_scenarios() -> Iterator[Scenario]:
    rng = np.random.default_rng(0)
    batches = np.repeat(["x", "y", "x", "y"], [12, 5, 10, 21])
    for name, description, samples, depth in (
        ("ifnb", "3 v 13", build_samples(3, 13), 1),
        ("ifnb", "2 v 6", build_samples(2, 6), 1),
        ("ifnb", "8 v 8, one side with a tenth of its cells", build_samples(8, 8), 0.1),
        ("ifnb", "3 v 5 v 8", build_samples(3, 5, 8), 1),
        ("ifnb", "8 v 8, a covariate", build_samples(8, 8, age=rng.normal(size=16)), 1),
        ("melanoma_16k", "3 v 45", build_samples(3, 45), 1),
        ("melanoma_16k", "24 v 24, one side with a tenth", build_samples(24, 24), 0.1),
        ("melanoma_16k", "24 v 24, one side with a thirtieth", build_samples(24, 24), 1 / 30),
        ("melanoma_16k", "24 v 24", build_samples(24, 24), 1),
        ("melanoma_16k", "5 v 5", build_samples(5, 5), 1),
        ("melanoma_16k", "4 v 10 v 34", build_samples(4, 10, 34), 1),
        ("melanoma_16k", "16 v 16 v 16", build_samples(16, 16, 16), 1),
        ("melanoma_16k", "17 v 31, unbalanced batches", build_samples(17, 31, batch=batches), 1),
        (
            "melanoma_16k",
            "a log-normal dose",
            pd.DataFrame({"condition": rng.lognormal(size=48)}),
            1,
        ),
        ("melanoma_16k", "4 random pairs", build_pairs(4), 1),
        ("melanoma_16k", "8 random pairs", build_pairs(8), 1),
        ("melanoma_16k", "24 random pairs", build_pairs(24), 1),
    ):
        yield Scenario(f"{name}, {description}", permute_samples(name, samples, depth), samples)
    yield Scenario("ifnb, 8 pairs, swapped within donors", swap_within_donors, build_pairs(8))
    ages = rng.normal(np.repeat([-0.5, 0.5], 8))
    for description, samples, concentration, depth in (
        ("3 v 3", build_samples(3, 3), 100, 1),
        ("5 v 5", build_samples(5, 5), 100, 1),
        ("3 v 13, more dispersed", build_samples(3, 13), 30, 1),
        ("8 v 8, one side with a tenth", build_samples(8, 8), 100, 0.1),
        ("4 v 4 v 4", build_samples(4, 4, 4), 100, 1),
        ("8 v 8, a confounding covariate", build_samples(8, 8, age=ages), 100, 1),
        ("6 pairs", build_pairs(6), 100, 1),
        ("5 donors in 3 conditions", build_pairs(5, 3), 100, 1),
    ):
        draw_counts = simulate_counts(samples, concentration, depth=depth)
        yield Scenario(f"simulated, {description}", draw_counts, samples)


def build_cells(counts: np.ndarray, samples: pd.DataFrame) -> AnnData:
    """Return the cells of a count table."""
    rows, clusters = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    obs = samples.iloc[rows].assign(sample=rows, leiden=clusters).reset_index(drop=True)
    return AnnData(obs=obs.rename(index=str))


def compute_q_values(scenario: Scenario, tables: Sequence[np.ndarray]) -> np.ndarray:
    """Return trials × clusters. The first trials are checked against ``get.composition``."""
    import scstab
    from scstab._analyses.composition.shares import compare_shares
    from scstab._input.design import read_design

    one_cell_each = build_cells(np.ones((len(scenario.samples), 1), int), scenario.samples)
    design = read_design(one_cell_each, "sample", "condition", **scenario.design_options)
    q_values = np.array([comparison.q for comparison in compare_shares(tables, design)])
    for counts, expected in zip(tables[:PUBLIC_CALL_TRIALS], q_values, strict=False):
        if counts.any(axis=1).all():
            adata = build_cells(counts, scenario.samples)
            scstab.tl.compare(adata, "leiden", partitions=adata.obs[["leiden"]].add_suffix("_copy"))
            table = scstab.get.composition(
                adata, sample="sample", condition="condition", **scenario.design_options
            )
            np.testing.assert_allclose(table["q"], expected[counts.any(axis=0)], rtol=1e-3)
    return q_values


def compute_simple_q_values(tables: list[np.ndarray], is_b: np.ndarray, test: str) -> np.ndarray:
    """Return trials × clusters, by Welch's test on arcsine-root shares or by the rank-sum test."""
    run_test = partial(stats.ttest_ind, equal_var=False) if test == "Welch" else stats.mannwhitneyu
    p_values = []
    for counts in tables:
        has_cells = counts.any(axis=1)
        angles = np.arcsin(np.sqrt(counts[has_cells] / counts[has_cells].sum(1, keepdims=True)))
        with warnings.catch_warnings(action="ignore"):
            p_values.append(run_test(angles[~is_b[has_cells]], angles[is_b[has_cells]]).pvalue)
    return stats.false_discovery_control(np.nan_to_num(p_values, nan=1), axis=1)


def draw_trials(scenario: Scenario, options: argparse.Namespace) -> list[np.ndarray]:
    rng = np.random.default_rng(options.seed)
    return [scenario.draw_counts(rng) for _ in range(options.trials)]


def print_error_rates(options: argparse.Namespace) -> None:
    print(f"Share of {options.trials} null trials with any q < {ALPHA}\n")
    print("| Design | scstab | Met | Welch | Rank |\n|---|--:|---|--:|--:|")
    for scenario in list_null_scenarios():
        tables = draw_trials(scenario, options)
        rate = (compute_q_values(scenario, tables) < ALPHA).any(axis=1).mean()
        conditions, simple_rates = scenario.samples["condition"], ["", ""]
        if scenario.samples.shape[1] == 1 and conditions.nunique() == 2:
            is_b = (conditions == "b").to_numpy()
            simple_rates = [
                f"{(compute_simple_q_values(tables, is_b, test) < ALPHA).any(axis=1).mean():.1%}"
                for test in ("Welch", "rank")
            ]
        cells = [scenario.name, f"{rate:.1%}", str(rate <= MAX_ERROR_RATE), *simple_rates]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_power(options: argparse.Namespace) -> None:
    print("| Threefold change of an 8% cluster | scstab | Welch, unpaired |\n|---|--:|--:|")
    for description, samples, concentration in (
        ("5 v 5", build_samples(5, 5), 200),
        ("5 v 5", build_samples(5, 5), 100),
        ("5 v 5", build_samples(5, 5), 50),
        ("3 v 13", build_samples(3, 13), 100),
        ("6 pairs", build_pairs(6), 100),
    ):
        scenario = Scenario(description, simulate_counts(samples, concentration, fold=3), samples)
        tables, is_b = draw_trials(scenario, options), (samples["condition"] == "b").to_numpy()
        power = (compute_q_values(scenario, tables)[:, 0] < ALPHA).mean()
        welch = (compute_simple_q_values(tables, is_b, "Welch")[:, 0] < ALPHA).mean()
        print(f"| {description}, {concentration=} | {power:.1%} | {welch:.1%} |", flush=True)


def compute_permutation_p_values(counts: np.ndarray, is_b: np.ndarray) -> np.ndarray:
    """Return each cluster's p-value in a permutation test of the difference of mean shares."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    return stats.permutation_test(
        (shares[~is_b], shares[is_b]),
        lambda first, second, axis: first.mean(axis) - second.mean(axis),
        n_resamples=PERMUTATION_COUNT,
        batch=5000,
        rng=0,
    ).pvalue


def compare_real_conditions(obs: pd.DataFrame, paired_by: str | None) -> pd.DataFrame:
    """Return each cluster's q-value by three tests, and the permutation test's p-value."""
    import scstab

    adata = AnnData(obs=obs.copy())
    scstab.tl.compare(adata, "leiden", partitions=obs[["leiden"]].add_suffix("_copy"))
    table = scstab.get.composition(
        adata, sample="sample", condition="condition", paired_by=paired_by
    )
    counts = pd.crosstab(obs["sample"], obs["leiden"]).to_numpy()
    is_b = obs.groupby("sample")["condition"].first().cat.codes.to_numpy() == 1
    permutation_p = compute_permutation_p_values(counts, is_b)
    columns = {
        "scstab": table["q"],
        "Welch": compute_simple_q_values([counts], is_b, "Welch")[0],
        "permutation": stats.false_discovery_control(permutation_p),
        "permutation_p": permutation_p,
    }
    return pd.DataFrame(columns)


def print_real_differences(options: argparse.Namespace) -> None:
    """Count the significant clusters. Only scstab's test uses the pairs."""
    tests = ["scstab", "Welch", "permutation"]
    for name, paired_by in (("ifnb", None), ("ifnb", "donor"), ("melanoma_16k", None)):
        adata = load_clustered(name).copy()
        table = compare_real_conditions(adata.obs, paired_by)
        print(f"{name}, {paired_by=}: the significant clusters of {len(table)}")
        print(table[(table[tests] < ALPHA).any(axis=1)].round(4).to_string())
        for resolution in (0.5, 1, 2):
            significant_counts = []
            for seed in range(options.seed + 1, options.seed + 1 + LEIDEN_SEED_COUNT):
                common.add_leiden(adata, resolution=resolution, rng=seed)
                table = compare_real_conditions(adata.obs, paired_by)
                significant_counts.append((table[tests] < ALPHA).sum())
            means = pd.DataFrame(significant_counts).mean().round(1).to_dict()
            print(f"Mean count over {LEIDEN_SEED_COUNT} Leiden seeds at {resolution=}: {means}")
        print(flush=True)


def time_composition(path: Path, repeats: int = 9) -> tuple[float, float]:
    """Return the median wall time and CPU time of the call, in seconds."""
    import scstab

    adata = anndata.read_h5ad(path)
    scstab.tl.compare(adata, "leiden", partitions=list(adata.obs.filter(like="run_")))
    call = partial(scstab.get.composition, adata, sample="sample", condition="condition")
    call()
    wall_times, cpu_times = [], []
    for _ in range(repeats):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        call()
        wall_times.append(time.perf_counter() - wall_start)
        cpu_times.append(time.process_time() - cpu_start)
    return statistics.median(wall_times), statistics.median(cpu_times)


def print_speed(options: argparse.Namespace) -> None:
    """Time both versions on the same partitions: the default runs and their controls."""
    import scstab

    adata = load_clustered("melanoma_16k").copy()
    columns = adata.obs[["sample", "condition", "leiden"]]
    scstab.tl.stability(adata, snc=False, engine="fast", progress=False)
    runs = scstab.get.partitions(adata, controls=True).add_prefix("run_")
    adata = scstab.tl.clear(adata, everything=True, copy=True)
    adata.obs = columns.join(runs)
    with tempfile.TemporaryDirectory() as directory:
        adata.write_h5ad(path := Path(directory) / "melanoma.h5ad")
        current = common.call_in_new_process(time_composition, path)
        previous = common.call_with_source(options.previous, time_composition, path)
    print(f"| melanoma_16k, {runs.shape[1]} runs | scstab | Previous | Ratio |\n|---|--:|--:|--:|")
    for clock, seconds, previous_seconds in zip(("wall", "CPU"), current, previous, strict=True):
        ratio = seconds / previous_seconds
        print(f"| {clock} | {seconds:.3f} s | {previous_seconds:.3f} s | {ratio:.2f} |")


ROWS = {
    "null": print_error_rates,
    "power": print_power,
    "real": print_real_differences,
    "speed": print_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=list(ROWS), help="by default all")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--previous", type=lambda path: Path(path).resolve())
    options = parser.parse_args()
    rows = options.rows or list(ROWS)
    if "speed" in rows and options.previous is None:
        parser.error("the row speed needs --previous")
    print(common.describe_machine())
    for row in rows:
        print()
        ROWS[row](options)


if __name__ == "__main__":
    main()
