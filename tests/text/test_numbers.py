"""Every number and cluster name in the findings and on the page, against the table it comes from.

The clusters have names without digits, such as ``Kab``, so every digit in a text is a quantity. A
text is reduced to its names and numbers, in order, and that whole list is compared.
"""

import re
from collections import Counter
from functools import cache
from itertools import product
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
from report_page import read_csv, read_embedding_data, read_rows, rename_clusters, write_page
from support import make_cells, run_tool, with_expression

import scstab
from scstab import get
from scstab._summary.result import open_result
from scstab._text.names import format_run

SEEDS = range(8)
NAMES = ["K" + "".join(letters) for letters in product(ascii_lowercase, repeat=2)]
TOKEN = re.compile(r"\bK[a-z]{2}\b|-?(?:∞|\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?%?)")
STORED_NAME = re.compile(r"control_|subsample_|leave_out|n_pcs|n_neighbors|thin_counts")
EVIDENCE = ["unsupported", "technical", "continuous", "undetermined", "distinct"]
DESIGN = {"sample": "sample", "condition": "condition"}


def assert_tokens(text, expected):
    """Integers must be exact, and other numbers correct to a hundredth."""
    tokens = TOKEN.findall(text)
    assert len(tokens) == len(expected), (text, expected)
    for token, value in zip(tokens, expected, strict=True):
        if isinstance(value, str):
            assert token == value, (text, expected)
            continue
        number = float(token.replace(",", "").replace("∞", "inf").removesuffix("%"))
        number /= 100 if token.endswith("%") else 1
        assert number == pytest.approx(value, abs=0.01), (text, expected)


def flatten(lists):
    return [item for items in lists for item in items]


def truncate_list(items, max_length):
    """Return the tokens of a list that ends in "and 3 more"."""
    omitted_count = [len(items) - max_length] if len(items) > max_length else []
    return [*flatten(items[:max_length]), *omitted_count]


def list_failure_tokens(row):
    if pd.isna(row.failure_mode):
        return []
    return [row.n_like_this] if row.failure_mode == "split" else [row.partner, row.n_like_this]


def list_failure_count_tokens(row):
    tokens = list_failure_tokens(row)
    return tokens and [*tokens, row.n_runs - row.n_recovered]


def list_worst_tokens(row):
    return [] if pd.isna(row.worst_perturbation) else [row.worst_n_recovered, row.worst_n_runs]


def list_control_tokens(row):
    return [row.control_recovery_rate * row.n_controls, row.n_controls] if row.n_controls else []


def list_range_tokens(scores):
    texts = {"1" if score == 1 else f"{min(score, 0.99):.2f}" for score in scores}
    return [scores.min(), scores.max(), scores.median()] if len(texts) > 1 else [scores.min()]


def list_group_tokens(names):
    return truncate_list([[name] for name in names], 4 if len(names) > 5 else 5)


class Case:
    """A random result, and the expected tokens of each text, from the tables of ``get``."""

    def __init__(self, seed, **covariates):
        self.adata = adata = self.make_result(seed)
        if covariates and adata.n_vars:  # get.boundaries takes them from the stored tests
            scstab.tl.boundaries(adata, "leiden", **covariates)
        self.options = {"min_jaccard": [0.75, 0.6][seed % 2], "min_recovery": [0.8, 0.6][seed // 4]}
        self.result = open_result(adata, None)
        self.clusters = get.clusters(adata, by="cluster", **covariates, **self.options)
        self.outcomes = get.clusters(adata, **self.options)
        self.failing = self.clusters[~self.clusters["reproducible"]]
        self.runs, self.partitions = get.runs(adata), get.partitions(adata)
        self.counted_runs = self.runs.loc[self.partitions.columns].query("perturbation != 'custom'")
        self.controls = self.runs[self.runs["perturbation"] == self.result.seed_control]
        self.markers = get.markers(adata) if adata.n_vars else None
        if self.markers is not None:
            # Texts count failures at their own min_jaccard, which get.markers does not take.
            failure_counts = self.clusters["n_runs"] - self.clusters["n_recovered"]
            names = self.markers.index.get_level_values("cluster")
            self.markers["n_not_recovered"] = failure_counts[names].to_numpy()
        groups = get.merged(adata, **self.options) if adata.n_vars else adata.obs["leiden"]
        self.groups = {name: name.split("+") for name in groups.cat.categories}
        self.pairs = get.boundaries(adata)
        mirrored = self.pairs.rename(columns={"cluster": "other", "other": "cluster"})
        sides = pd.concat([self.pairs, mirrored])
        sides["strength"] = sides["evidence"].map(EVIDENCE.index)
        self.sides = sides.sort_values(["strength", "connectivity"], ascending=[True, False])

    @staticmethod
    def make_result(seed):
        generator = np.random.default_rng(seed)
        sizes = generator.integers(20, 70, generator.integers(3, 7))
        adata = make_cells(sizes, generator.uniform(2.5, 5), resolution=[0.6, 1, 2, 3][seed % 4])
        in_one_donor = (adata.obs["leiden"] == "1") & (generator.random(adata.n_obs) < 0.9)
        adata.obs["donor"] = adata.obs["donor"].astype(str).mask(in_one_donor, "Z")
        adata.obs["sample"] = generator.choice(list("stuvwxyz"), adata.n_obs)
        is_enriched = (adata.obs["truth"] == "0") & (generator.random(adata.n_obs) < seed % 2 * 0.9)
        adata.obs.loc[is_enriched, "sample"] = generator.choice(list("stuv"), is_enriched.sum())
        adata.obs["condition"] = np.where(adata.obs["sample"] < "w", "ill", "well")
        if seed % 4 in (1, 2):
            adata = with_expression(adata, gradient=[0, 0.5][seed // 4])
        rename_clusters(adata, NAMES)
        run_tool("subsample", adata, n_runs=10, embed="fixed", n_jobs=1)
        if seed % 3 == 0:
            run_tool("resolution", adata, resolutions=[0.05, 0.1], n_jobs=1)
        else:
            run_tool("leave_out" if seed % 3 == 1 else "representation", adata, n_jobs=1)
        if seed % 4 == 0:
            scstab.tl.compare(adata, partitions="truth")
        if adata.n_vars:
            scstab.tl.markers(adata, n_genes=2, within=2)
        return adata

    def list_run_tokens(self, run):
        return [
            float(token[:-1]) / 100 if token.endswith("%") else float(token)
            for token in TOKEN.findall(format_run(self.result, run))
        ]

    def list_dependences(self):
        """Return the clusters that are lost without the donor that has most of their cells."""
        dependences = []
        for run in self.runs.query("perturbation == 'leave_out_donor'").index:
            labels, partition = self.adata.obs["leiden"].astype(str), self.partitions[run]
            table = pd.crosstab(labels, partition)
            unions = np.add.outer(table.sum(axis=1).to_numpy(), table.sum().to_numpy()) - table
            jaccard = (table / unions).max(axis=1)
            for name, share in partition.isna().groupby(labels).mean().items():
                control_rate = self.outcomes.loc[(name, "leave_out_donor"), "control_recovery_rate"]
                is_lost = jaccard.get(name, 0) < self.options["min_jaccard"] and control_rate > 0.5
                if share == 1 or (share > 0.5 and is_lost):
                    dependences.append([name, share])
        return sorted(dependences, key=lambda dependence: -dependence[1])

    def count_group_recoveries(self, group):
        """Count by brute force, after each run's clusters take the name of their majority group."""
        group_by_name = {name: key for key, names in self.groups.items() for name in names}
        labels = self.adata.obs["leiden"].astype(str).map(group_by_name)
        recoveries = []
        for run in self.counted_runs.index:
            table = pd.crosstab(labels, self.partitions[run]).reindex(labels.unique()).dropna()
            if group in table.index:
                matched = table.loc[:, table.idxmax() == group].sum(axis=1)
                union = table.loc[group].sum() + matched.sum() - matched[group]
                recoveries.append(matched[group] / union >= self.options["min_jaccard"])
        return [sum(recoveries), len(recoveries)]

    def expect_answer(self, text):
        counts = [[row.Index, row.n_recovered, row.n_runs] for row in self.failing.itertuples()]
        verdict = [len(self.clusters), self.options["min_recovery"], len(self.counted_runs)]
        if counts:
            named_count = len(re.findall(r"K[a-z]{2}", text))
            verdict = [len(counts), *verdict[:2], *truncate_list(counts, named_count)]
        return [*verdict, self.options["min_jaccard"]]

    def expect_dependences(self, _):
        return truncate_list(self.list_dependences(), 3)

    def expect_weak_perturbations(self, _):
        rows = self.clusters[self.clusters["reproducible"]].dropna(subset="worst_perturbation")
        rows = rows[rows["worst_n_recovered"] / rows["worst_n_runs"] < 0.5]
        names_by_count = {}
        for row in rows.itertuples():
            key = (row.worst_perturbation, *list_worst_tokens(row))
            names_by_count.setdefault(key, []).append([row.Index])
        groups = list(names_by_count.items())
        other_count = sum(len(names) for _, names in groups[2:])
        tokens = flatten([*truncate_list(names, 3), *key[1:]] for key, names in groups[:2])
        return tokens + ([other_count] if other_count else [])

    def expect_borderline(self, _):
        needed = np.ceil(self.options["min_recovery"] * self.clusters["n_runs"] - 1e-9)
        rates = self.clusters["recovery_rate"]
        is_near = (self.clusters["n_recovered"] - needed).between(-2, 1) & (rates > 0) & (rates < 1)
        return [2, *truncate_list([[name] for name in self.clusters.index[is_near]], 6)]

    def expect_worst_cluster(self, text):
        row = self.failing[:2].loc[TOKEN.search(text)[0]]
        return [row.name, *list_failure_count_tokens(row), *list_control_tokens(row)]

    def expect_evidence_counts(self, text):
        counts = re.findall(rf"(\d+) ({'|'.join(EVIDENCE)})", text)
        assert {name: int(count) for count, name in counts} == Counter(self.pairs["evidence"])
        return [len(self.pairs), *(int(count) for count, _ in counts)]

    def list_artefact_tokens(self, name, text):
        """Return the shares of the values that ``text`` names or counts."""
        column, obs = self.clusters["artefact"][name], self.adata.obs
        shares = pd.crosstab(obs[column], obs["leiden"] == name, normalize="columns")
        enriched = shares[shares[True] > shares[False]]
        assert column in text
        counts = [len(enriched), len(shares)] if len(enriched) > 3 else []
        return [enriched[True].sum(), *counts, enriched[False].sum()]

    def list_by_action(self, action):
        ordered = self.clusters.loc[self.adata.obs["leiden"].cat.categories]
        ordered = ordered.sort_values("recovery_rate", kind="stable")
        return list(ordered.index[ordered["action"] == action])

    def expect_checks(self, text):
        names_by_column, tokens, others = {}, [], []
        for name in self.list_by_action("check"):
            column = self.clusters["advice"][name].rpartition("check ")[2]
            names_by_column.setdefault(column, []).append([name])
        for names in names_by_column.values():
            if len(names) == 1 and self.clusters["artefact"][name := names[0][0]]:
                tokens += [name, *self.list_artefact_tokens(name, text)]
            else:
                others += truncate_list(names, 3)
        return tokens + others

    def find_offered_partner(self, name):
        partner = re.search(r"with (K[a-z]{2}) unless", self.clusters["advice"][name])[1]
        assert self.sides.set_index(["cluster", "other"])["evidence"][name, partner] == "continuous"
        return partner

    def expect_merges(self, _):
        merged = set(self.list_by_action("merge"))
        joined = [list_group_tokens(names) for names in self.groups.values() if merged & set(names)]
        tokens = truncate_list(joined, 3)
        if offered := self.list_by_action("merge unless"):
            pair = [offered[0], self.find_offered_partner(offered[0])]
            tokens += pair + truncate_list([[name] for name in offered if name not in pair], 3)
        return tokens

    def expect_worst_run(self, _):
        ari = self.counted_runs["ari"]
        controls = list_range_tokens(self.controls["ari"])
        return [*self.list_run_tokens(ari.idxmin()), ari.min(), 1, *controls]

    def expect_markers(self, _):
        is_kept = self.markers["n_kept"] == self.markers["n_runs"]
        inherited_count = (is_kept & (self.markers["n_not_recovered"] > 0)).sum()
        counts = is_kept.groupby("cluster", sort=False).agg(["sum", "size", "mean"])
        fewest = counts[counts["mean"] < 1].sort_values("mean", kind="stable")[:3]
        return [
            *(len(is_kept), is_kept.sum(), 2),
            *([inherited_count] if inherited_count else []),
            *flatten(fewest[["sum", "size"]].itertuples()),
        ]

    def expect_external_partitions(self, _):
        return [1, self.runs["ari"]["custom_truth"]]

    def expect_nothing(self, _):
        return []

    def expect_cluster_section(self, name):
        row = self.clusters.loc[name]
        tokens = [name, row["size"], row.n_recovered, row.n_runs, *list_control_tokens(row)]
        tokens += [*list_failure_count_tokens(row), *list_worst_tokens(row)]
        if row.jaccard_min < 1:
            tokens += [row.jaccard_min, *self.list_run_tokens(row.worst_run)]
        tokens += [share for cluster, share in self.list_dependences() if cluster == name]
        return [*tokens, *map(int, TOKEN.findall(row.note))]

    def list_partners(self, name):
        row = self.clusters.loc[name]
        if row.action == "merge unless":
            return [self.find_offered_partner(name)]
        return [
            other for other in self.groups[row.group] if other != name and row.action == "merge"
        ]

    def list_action_tokens(self, name):
        return truncate_list([[other] for other in self.list_partners(name)], 3)

    def expect_cluster_evidence(self, name, text):
        row, sides = self.clusters.loc[name], self.sides[self.sides["cluster"] == name]
        named = pd.concat([sides[sides["other"].isin(self.list_partners(name))], sides])[:1]
        tokens = list(named["other"][named["evidence"] != "distinct"])
        tokens += self.list_artefact_tokens(name, text) if row.artefact else []
        tokens += self.list_action_tokens(name)
        if row.action == "keep":
            tokens += list(named["other"][named["evidence"] == "unsupported"])
        for _, others in sides.groupby("strength")["other"] if len(sides) > 1 else ():
            tokens += truncate_list([[other] for other in others], 5)
        return [*tokens, row.top_sample_share]

    def find_destinations(self, perturbation):
        """Return cells × runs: the majority label of the cell's cluster, or "new" if split off."""
        labels, destinations = self.adata.obs["leiden"].astype(str), {}
        for run in self.runs.query("perturbation == @perturbation").index:
            partition = self.partitions[run].cat.codes.where(self.partitions[run].notna())
            # A tie goes to the label that appears first.
            table = pd.crosstab(labels, partition).reindex(labels.unique()).fillna(0)
            majority = table.idxmax()
            names = partition.map(majority)
            sizes = table.max()
            is_smaller = sizes.groupby(majority).rank(method="first", ascending=False) > 1
            is_new = partition.map(is_smaller).eq(True) & (names == labels)
            destinations[run] = names.mask(is_new, "new")
        return pd.DataFrame(destinations)


EXPECTATIONS = {
    r"\d+ of the |All \d+ ": Case.expect_answer,
    "Lost when": Case.expect_dependences,
    "Split test": Case.expect_evidence_counts,
    "No split could": Case.expect_nothing,
    "Check ": Case.expect_checks,
    "Merge |Your choice": Case.expect_merges,
    "Though reproducible": Case.expect_weak_perturbations,
    "Borderline": Case.expect_borderline,
    "Cluster ": Case.expect_worst_cluster,
    "The worst run": Case.expect_worst_run,
    r"Of \d+ markers": Case.expect_markers,
    "Not counted": Case.expect_external_partitions,
    "Reproducible does not": Case.expect_nothing,
}
get_case = cache(Case)


def check_finding(case, finding):
    (pattern,) = (pattern for pattern in EXPECTATIONS if re.match(pattern, finding))
    assert_tokens(finding, EXPECTATIONS[pattern](case, finding))
    assert not STORED_NAME.search(finding)
    return pattern


def test_every_number_in_the_findings_equals_its_table():
    checked_patterns = set()
    for case in map(get_case, SEEDS):
        findings = get.findings(case.adata, **case.options)
        assert len(findings) <= 8
        assert len(" ".join(findings).split()) <= 250
        assert check_finding(case, findings[0]) == next(iter(EXPECTATIONS))
        checked_patterns |= {check_finding(case, finding) for finding in findings}
    assert checked_patterns == set(EXPECTATIONS)


class SearchCase:
    """A random sweep and grid search, and the expected tokens of their sentences.

    Results come from the tables of ``get``, and settings from the arguments of the calls.
    """

    def __init__(self, seed):
        generator = np.random.default_rng(seed)
        self.resolution = [0.3, 1.5][seed % 2]
        sizes, distance = generator.integers(40, 70, 4), [7, 5, 1][seed % 3]
        self.adata = adata = make_cells(sizes, distance, resolution=self.resolution)
        labels = adata.obs["leiden"]
        adata.obs["leiden"] = labels.cat.rename_categories(NAMES[: labels.nunique()])
        run_tool("seed", adata, n_jobs=1)
        self.run_count, self.fraction = generator.integers(3, 7), generator.choice([0.7, 0.85])
        self.rule = {
            "min_share": generator.choice([0.85, 0.9]),
            "min_jaccard": generator.choice([0.55, 0.65]),
            "min_recovery": generator.choice([0.5, 0.6]),
        }
        self.margin = [None, 0.1][seed // 3]
        options = {"n_runs": self.run_count, "fraction": self.fraction, "engine": "fast"}
        options |= {"n_jobs": 1, "progress": False}
        resolutions = [0.3] if seed == 4 else [0.1, 0.3, 1.5, 4]
        scstab.tl.resolution_sweep(
            adata,
            resolutions=resolutions,
            n_pcs=8 if seed == 2 else 10,
            margin=self.margin,
            **self.rule,
            **options,
        )
        scstab.tl.grid_search(
            adata, n_pcs=[6, 10], n_neighbors=[9, 15], resolutions=[0.3, 0.8, 1.5], **options
        )
        self.written_row = int(generator.integers(12)) if seed % 2 else None
        if self.written_row is not None:
            scstab.tl.grid_search(adata, row=self.written_row, n_jobs=1)
        self.sweep, self.grid = get.sweep(adata), get.grid_search(adata)

    def expect_sweep_findings(self):
        tokens = []
        for resolution, row in self.sweep[self.sweep["present"]].iterrows():
            tokens = [resolution, row["n_clusters"]]
            clusters = get.sweep(self.adata, by="cluster").loc[resolution].query("not reproducible")
            names = clusters.sort_values("size", ascending=False, kind="stable")["name"]
            if len(names):
                named = truncate_list([[name] for name in names], 4 if len(names) > 5 else 5)
                tokens += [row["share_reproducible"], *named]
        counts = self.sweep.loc[self.sweep["passes"], "n_clusters"]
        tokens += [len(counts), len(self.sweep)] if len(counts) > 1 else []
        return tokens + flatten(counts.tail(1).items())

    def expect_sweep_methods(self):
        resolutions = self.sweep.index
        span = [len(resolutions), resolutions.min(), resolutions.max()]
        return [
            *(span if len(resolutions) > 1 else resolutions),
            *(15, self.run_count, self.fraction, *self.rule.values()),
            *([self.margin, 0.75, 1] if self.margin else []),
        ]

    def list_row_tokens(self, row):
        columns = ["n_pcs", "n_neighbors", "resolution", "subsample_ari", "share_reproducible"]
        return [row, *self.grid.loc[row, columns]]

    def expect_grid_findings(self):
        counts, tokens = self.grid["n_clusters"], []
        (present,) = self.grid.query(
            "n_pcs == 10 and n_neighbors == 15 and resolution == @self.resolution"
        ).index
        for row in self.grid.index[self.grid["selected"] & (counts == counts[present])]:
            tokens = [counts[present], *self.list_row_tokens(present)]
            tokens += self.list_row_tokens(row) if row != present else []
        tokens += [len(counts), *sorted({counts.min(), counts.max()})]
        if self.written_row is not None:
            tokens += [counts[self.written_row], *self.list_row_tokens(self.written_row)]
        return tokens

    def expect_grid_methods(self):
        return [len(self.grid), 6, 10, 9, 15, 0.3, 1.5, self.run_count, self.fraction]


SEARCH_EXPECTATIONS = {
    r"coordinates, (?:'leiden' \(|no res|only res|\d+ of \d+ res).*?(?= On fixed)": (
        SearchCase.expect_sweep_findings
    ),
    r"(?:Clusterings|The clusters) at .*?(?= We scored)": SearchCase.expect_sweep_methods,
    r"coordinates, (?:your setting|\d+ settings).*types there are": SearchCase.expect_grid_findings,
    r"We scored \d+ settings.*": SearchCase.expect_grid_methods,
}
SEARCH_PHRASES = [
    *("No resolution", "Only resolution", "resolutions pass", ") passes", "does not pass"),
    *("The clusters at", "Gaussian null", "clusters, from row", "is the one selected", "is row"),
]
get_search_case = cache(SearchCase)


def test_every_number_about_the_sweep_and_the_grid_search_equals_its_table():
    texts = []
    for case in map(get_search_case, SEEDS[:6]):
        texts.append(get.methods(case.adata, results=True))
        for pattern, list_expected in SEARCH_EXPECTATIONS.items():
            (sentences,) = re.findall(pattern, texts[-1])
            assert_tokens(sentences, list_expected(case))
    assert [phrase for phrase in SEARCH_PHRASES if phrase not in " ".join(texts)] == []


def test_every_number_in_the_search_sentences_of_the_page_equals_its_table(tmp_path):
    case = get_search_case(1)
    paragraphs = write_page(case.adata, tmp_path).select("#sweep-1 > p, #grid-search-1 > p")
    sweep_answer, sweep_methods, grid_answer, grid_methods = (item.text for item in paragraphs)
    assert [sweep_answer, grid_answer] == [case.sweep.attrs["answer"], case.grid.attrs["answer"]]
    assert_tokens(sweep_methods, case.expect_sweep_methods())
    assert_tokens(grid_methods, case.expect_grid_methods())


def check_table(element, table, list_tokens):
    """Compare the text of each row with ``list_tokens``, and the CSV file with ``table``."""
    table = table.reset_index(drop=table.index.names == [None])
    for cells, row in zip(read_rows(element), table.itertuples(), strict=True):
        assert_tokens(" | ".join(cells.values()), list_tokens(row))
    numbers = table.select_dtypes("number").astype(float)
    np.testing.assert_allclose(read_csv(element)[numbers.columns].astype(float), numbers, rtol=1e-6)


def drop_missing(*values):
    return [value for value in values if pd.notna(value)]


def list_boundary_tokens(row):
    return drop_missing(row.other, row.replication, row.q)


def list_marker_tokens(row):
    return [row.rank, row.n_kept, row.n_runs, row.rank_median, row.rank_worst]


def list_composition_tokens(row):
    estimates = drop_missing(row.log2_fold, row.log2_fold_lower, row.log2_fold_upper, row.q)
    counts = [row.n_significant, row.n_runs, *([row.n_absent] if row.n_absent else [])]
    return [*estimates, *counts, *drop_missing(row.offset_by)]


def check_overview(case, page):
    check_finding(case, " ".join(paragraph.text for paragraph in page.select("#answer p")))
    for item in page.select("#findings li"):
        check_finding(case, item.text)
    element = page.select_one("[data-table=clusters]")
    check_table(
        element,
        case.clusters,
        lambda row: [
            *(row.cluster, row.n_recovered, row.n_runs, *list_failure_count_tokens(row)),
            *(*list_control_tokens(row), *case.list_action_tokens(row.cluster), row.size),
        ],
    )
    for cells, row in zip(read_rows(element), case.clusters.itertuples(), strict=True):
        verdict = "yes" if row.reproducible else "no"
        assert cells["Reproducible"] == verdict + " (borderline)" * row.borderline


def check_outcomes(case, element, name, shares):
    rows = case.outcomes.loc[name].itertuples()
    for cells, row in zip(read_rows(element), rows, strict=True):
        lost, gained = cells.pop("Its cells go to", ""), cells.pop("It receives", "")
        counts = [row.n_recovered, row.n_runs] if row.n_runs else []
        expected = [*counts, *list_failure_count_tokens(row), *drop_missing(row.jaccard_median)]
        assert_tokens(" | ".join(cells.values()), [*expected, *list_control_tokens(row)])
        table = shares[row.Index].reindex([*case.clusters.index], fill_value=0)
        table = table.reindex(columns=[*case.clusters.index, "new"], fill_value=0)
        for text, flows in ((lost, table.loc[name]), (gained, table[name])):
            flows = flows.drop(name)
            parts = text.split(", ") if text else []
            percentages = [int(re.search(r"(\d+)%", part)[1]) / 100 for part in parts]
            names = [re.search(r"K[a-z]{2}|new", part)[0] for part in parts]
            assert percentages == pytest.approx(flows[names].tolist(), abs=0.01)
            assert flows[names].tolist() == pytest.approx(list(flows[flows >= 0.01].nlargest(3)))


def check_cluster_sections(case, page, destinations, composition):
    labels = case.adata.obs["leiden"].astype(str)
    shares = {
        name: pd.crosstab(
            labels.to_numpy().repeat(table.shape[1]), table.stack().to_numpy(), normalize="index"
        )
        for name, table in destinations.items()
    }
    for section, name in zip(page.select(".cluster"), case.clusters.index, strict=True):
        text = " ".join(element.text for element in section.select("h2, .status, .recovery"))
        assert_tokens(text, case.expect_cluster_section(name))
        tables = {table["data-table"].split("_")[-1]: table for table in section.select(".table")}
        check_outcomes(case, tables.pop("outcomes"), name, shares)
        check_table(tables.pop("composition"), composition.loc[[name]], list_composition_tokens)
        evidence = section.select_one(".evidence").text
        assert_tokens(evidence, case.expect_cluster_evidence(name, evidence))
        if len(sides := case.sides[case.sides["cluster"] == name]):
            sides = sides.drop(columns=["strength", "mixed"])
            check_table(tables.pop("boundaries"), sides, list_boundary_tokens)
        if case.markers is not None and name in case.markers.index:
            check_table(tables.pop("markers"), case.markers.loc[[name]], list_marker_tokens)
        assert not tables


def check_composition_sentences(page, composition):
    significant = composition[composition["q"] < 0.05]
    opening, *sentences = re.split(r"(?<=\.) ", page.select_one("#composition > p").text)
    assert_tokens(
        opening, [len(significant), composition["q"].count(), 0.05] if len(significant) else [0.05]
    )
    significant = significant.sort_values("n_significant", ascending=False, kind="stable")
    expected = []
    for _, rows in significant.groupby("higher_in"):
        columns = ["n_significant", "n_runs", "n_absent", "n_not_recovered"]
        for counts, alike in rows.groupby(columns, sort=False):
            expected += [*alike.index, *counts[:2], *filter(None, counts[2:])]
    assert_tokens(" ".join(text for text in sentences if text.startswith("Higher")), expected)


def check_other_sections(case, page, composition):
    tables = {table["data-table"]: table for table in page.select("main > section .table")}
    check_table(
        tables.pop("boundaries"),
        case.pairs,
        lambda row: [
            *(row.cluster, *list_boundary_tokens(row)),
            *drop_missing(row.density_ratio, row.density_ratio_upper, row.density_z, row.mixed),
        ],
    )
    for paragraph in page.select("#boundaries > p:not(.note)"):
        check_finding(case, paragraph.text)
    joined = [group for group, names in case.groups.items() if len(names) > 1]
    merges = read_rows(tables.pop("boundaries_Advised merges")) if joined else []
    for group, cells in zip(joined, merges, strict=True):
        size = case.clusters["size"][case.groups[group]].sum()
        expected = [
            *list_group_tokens(case.groups[group]),
            size,
            *case.count_group_recoveries(group),
        ]
        assert_tokens(
            " | ".join(cells[key] for key in ("Group", "Cells", "Recovered in")), expected
        )
    check_table(
        tables.pop("composition"),
        composition,
        lambda row: [row.cluster, *list_composition_tokens(row)],
    )
    check_composition_sentences(page, composition)
    if case.markers is not None:
        check_finding(case, page.select_one("#markers > p").text)
        rates = (case.markers["n_kept"] / case.markers["n_runs"]).sort_values(kind="stable")
        markers = case.markers.loc[rates.index]
        check_table(
            tables.pop("markers"), markers, lambda row: [row.cluster, *list_marker_tokens(row)]
        )
    check_table(
        tables.pop("runs"),
        case.runs,
        lambda row: [
            *case.list_run_tokens(row.run),
            *drop_missing(row.n_cells, row.n_clusters, row.ari, row.ecs),
            *drop_missing(row.steadiness, row.cohesiveness),
        ],
    )
    summary = get.summary(case.adata)
    for cells, row in zip(
        read_rows(tables.pop("perturbations")), summary.itertuples(), strict=True
    ):
        assert [cells.pop("Changed"), cells.pop("Held fixed")] == [row.changed, row.held_fixed]
        scores = drop_missing(row.ari_median, row.ari_min, row.control_ari_median)
        assert_tokens(" | ".join(cells.values()), [row.n_runs, *scores])
    recipe = {row["Item"]: row["Value"] for row in read_rows(tables.pop("recipe"))}
    assert recipe == get.recipe(case.adata)["value"].map(str).to_dict()
    assert not tables
    methods = page.find(id="methods-text").text
    assert methods == get.methods(case.adata, **DESIGN, **case.options)
    assert (
        f"in {get.runs(case.adata)['perturbation'].str.startswith('control').sum()} control runs"
        in methods
    )


def check_embedding(case, page, destinations):
    data, cells = read_embedding_data(page), get.cells(case.adata)
    names = np.array([*(cluster["name"] for cluster in data["clusters"]), "new"])
    assert list(names[data["cluster"]]) == list(cells["cluster"])
    assert np.corrcoef(data["x"], case.adata.obsm["X_umap"][:, 0])[0, 1] == pytest.approx(1)
    score_columns = [f"ecs_{name}" for name in case.counted_runs["perturbation"].unique()]
    scores = {"score": cells[score_columns].min(axis=1), "confidence": cells["confidence"]}
    for name, expected in scores.items():
        np.testing.assert_allclose(np.divide(data[name], 100), expected, atol=0.0101)
    for moves, table in zip(data["moves"], destinations.values(), strict=True):
        moved = table.mask(table.eq(cells["cluster"].astype(str), axis=0))
        assert sorted(moves["cell"]) == list(np.flatnonzero(moved.notna().any(axis=1)))
        for cell, destination, count, run_count in pd.DataFrame(moves).itertuples(index=False):
            counts = Counter(moved.iloc[cell].dropna())
            assert count == counts[names[destination]] == max(counts.values())
            assert run_count == table.iloc[cell].count()


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_every_number_on_the_page_equals_its_table(seed, tmp_path):
    case = Case(seed, sample="sample")
    page = write_page(case.adata, tmp_path, **DESIGN, **case.options)
    destinations = {name: case.find_destinations(name) for name in get.summary(case.adata).index}
    composition = get.composition(case.adata, **DESIGN)
    # The page counts failures at its own min_jaccard, which get.composition does not take.
    composition["n_not_recovered"] = case.clusters["n_runs"] - case.clusters["n_recovered"]
    check_overview(case, page)
    check_cluster_sections(case, page, destinations, composition)
    check_other_sections(case, page, composition)
    check_embedding(case, page, destinations)
