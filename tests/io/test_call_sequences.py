"""Long sequences of interactive calls, against a model of what must then be true."""

import re
import warnings
from itertools import count

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata.acc import A
from support import (
    KEY,
    NO_PROGRESS,
    add_leiden,
    add_neighbors,
    make_cells,
    write_and_read,
)

import scstab
from scstab import get

READERS = {
    "stability": [get.summary, get.runs, get.pairs, get.disagreement, get.findings, get.methods],
    "sweep": [get.sweep],
    "snc": [get.snc],
}


def to_text(values):
    values = values.astype("float32") if values.dtype.kind == "f" else values
    return values.astype(object).where(values.notna(), "missing").astype(str)


class SessionModel:
    """The model: the user's columns, and what each result saw when it was made."""

    def __init__(self, cells, generator, directory):
        self.adata, self.generator, self.directory, self.numbers = (
            cells,
            generator,
            directory,
            count(),
        )
        self.user_columns = {name: to_text(values) for name, values in cells.obs.items()}
        self.results = {}

    def choose_randomly(self, choices):
        return list(choices)[self.generator.integers(len(choices))]

    def mark_user_owned(self, name):
        self.user_columns[name] = to_text(self.adata.obs[name])

    def list_label_columns(self):
        labels = self.adata.obs.select_dtypes(exclude="floating")
        names = labels.filter(regex="^leiden$|_run_|_reference|^resolution_sweep").columns
        return [name for name in names if self.adata.obs[name].nunique() > 1] or ["truth"]

    def read_slot(self, slot):
        kind, name = slot
        if kind == "obs":
            return tuple(pd.factorize(self.adata.obs[name])[0])
        if name in (entries := getattr(self.adata, kind)):
            return (entries[name].toarray() if kind == "obsp" else entries[name]).tobytes()
        return None

    def record_result(self, key, kind, slots):
        slot_values = {slot: self.read_slot(slot) for slot in slots}
        self.results[key] = (kind, list(self.adata.obs_names), slot_values)

    def record_stability_result(self, key, reference):
        recipe = self.adata.uns[key]["params"].get("recipe", {})
        slots = [("obs", reference), ("obsp", recipe.get("obsp")), ("obsm", recipe.get("use_rep"))]
        self.record_result(key, "stability", slots)

    def run_perturbation(self):
        tool, options = self.choose_randomly(
            [("seed", {"n_runs": 1}), ("subsample", {"n_runs": 2})]
        )
        store = self.choose_randomly([None, None, "obs", "obsm"])
        getattr(scstab.tl, tool)(
            self.adata, "leiden", store=store, n_jobs=1, **options, **NO_PROGRESS
        )
        self.record_stability_result(KEY, "leiden")

    def score_other_column(self):
        name = self.choose_randomly(self.list_label_columns())
        scstab.tl.compare(self.adata, name, partitions="truth")
        self.mark_user_owned(name)
        self.record_stability_result(f"{name}_stability", name)

    def sweep(self):
        options = {"resolutions": [0.5, self.choose_randomly([1, 2])], "null": False, "n_runs": 2}
        options["store"] = self.choose_randomly([None, "obsm"])
        scstab.tl.resolution_sweep(self.adata, use_rep="X_pca", n_jobs=1, **options, **NO_PROGRESS)
        self.record_result("resolution_sweep", "sweep", [("obsm", "X_pca")])

    def snc(self):
        scstab.tl.snc(self.adata, use_rep="X_pca", n_draws=2, local=True, n_jobs=1)
        self.record_result("snc_umap", "snc", [("obsm", "X_pca"), ("obsm", "X_umap")])

    def rename(self):
        name, number = self.choose_randomly(self.list_label_columns()), next(self.numbers)
        values = self.adata.obs[name].astype("category")
        self.adata.obs[name] = values.cat.rename_categories(lambda label: f"{label} ({number})")
        self.mark_user_owned(name)

    def edit_one_label(self):
        name = self.choose_randomly(self.list_label_columns())
        values = self.adata.obs[name].astype(object)
        # The first cell, which every subset below keeps: an edit that is gone is no edit.
        values.iloc[0] = f"edited {next(self.numbers)}"
        self.adata.obs[name] = values.astype("category")
        self.mark_user_owned(name)

    def edit_one_score(self):
        if len(names := self.adata.obs.select_dtypes("floating").columns):
            name = self.choose_randomly(names)
            self.adata.obs[name] = np.r_[2.0 + next(self.numbers), self.adata.obs[name].iloc[1:]]
            self.mark_user_owned(name)

    def draw_cell_mask(self):
        return np.r_[True, self.generator.random(self.adata.n_obs - 1) < 0.9]

    def subset(self):
        self.adata = self.adata[self.draw_cell_mask()].copy()

    def concatenate(self):
        first = self.draw_cell_mask()
        parts = [self.adata[first].copy(), self.adata[~first].copy()]
        self.adata, self.results = (
            anndata.concat(parts, join=self.choose_randomly(["inner", "outer"])),
            {},
        )

    def recluster(self):
        add_leiden(
            add_neighbors(self.adata, use=A.obsm["X_pca"]),
            resolution=self.choose_randomly([0.5, 1, 2]),
        )
        self.mark_user_owned("leiden")

    def rebuild_graph(self):
        add_neighbors(
            self.adata, use=A.obsm["X_pca"], n_neighbors=int(self.choose_randomly([10, 20]))
        )

    def scale_coordinates(self):
        name = self.choose_randomly(["X_pca", "X_umap"])
        self.adata.obsm[name] = self.adata.obsm[name] * np.float32(1.5)

    def clear(self):
        if self.results:
            scstab.tl.clear(self.adata, key := self.choose_randomly(self.results))
            del self.results[key]

    def clear_everything(self):
        scstab.tl.clear(self.adata, everything=True)
        self.results = {}
        assert set(self.adata.obsm) == {"X_pca", "X_umap"}
        assert set(self.adata.uns) <= {"leiden", "neighbors"}
        assert all("sweep" in name for name in set(self.adata.obs) - set(self.user_columns))

    def save_and_reload(self):
        self.adata = write_and_read(self.adata, self.directory / f"{next(self.numbers)}.h5ad")

    def check(self):
        for name, values in self.user_columns.items():
            assert to_text(self.adata.obs[name]).equals(values[self.adata.obs_names]), name
        for key, (kind, cells, slot_values) in self.results.items():
            is_stale = cells != list(self.adata.obs_names) or any(
                self.read_slot(slot) not in (None, before) for slot, before in slot_values.items()
            )
            with warnings.catch_warnings(record=True, action="always") as caught:
                output = self.choose_randomly(READERS[kind])(self.adata, key)
            text = output.to_string() if isinstance(output, pd.DataFrame) else str(output)
            assert ("stale" in text) == bool(caught) == is_stale, (key, text)


STEPS = [
    *[
        SessionModel.run_perturbation,
        SessionModel.rename,
        SessionModel.sweep,
        SessionModel.recluster,
    ]
    * 2,
    *(
        SessionModel.score_other_column,
        SessionModel.snc,
        SessionModel.edit_one_label,
        SessionModel.edit_one_score,
    ),
    *(
        SessionModel.subset,
        SessionModel.concatenate,
        SessionModel.rebuild_graph,
        SessionModel.scale_coordinates,
    ),
    *(
        SessionModel.clear,
        SessionModel.clear,
        SessionModel.clear_everything,
        SessionModel.save_and_reload,
    ),
]


def ignore_user_warnings():
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@pytest.mark.parametrize("seed", range(8))
def test_random_call_sequence_keeps_user_columns_and_flags_stale_results(seed, tmp_path):
    session = SessionModel(make_cells(sizes=(80, 70, 50)), np.random.default_rng(seed), tmp_path)
    n_checked = 0
    for _ in range(40):
        step = session.choose_randomly(STEPS)
        try:
            with ignore_user_warnings():
                step(session)
        except ValueError as error:
            # A tool may reject edited labels or an occupied key. Nothing may be lost then either.
            if not re.search("set_reference|key_added|annotation=", str(error)):
                raise
        session.check()
        n_checked += len(session.results)
    assert n_checked >= 10


def test_clear_keeps_scored_sweep_column(adata):
    scstab.tl.resolution_sweep(adata, resolutions=[0.5, 1], null=False, n_runs=2, **NO_PROGRESS)
    scstab.tl.seed(adata, "resolution_sweep_0.5", n_runs=1, **NO_PROGRESS)
    scstab.tl.clear(adata)
    scstab.tl.clear(adata)
    assert list(adata.obs.filter(like="sweep")) == ["resolution_sweep_0.5"]


def test_scored_run_column_survives_clear_and_concat(scored):
    scstab.tl.compare(scored, chosen := f"{KEY}_run_n_pcs_5", partitions="truth")
    scstab.tl.clear(scored, chosen)
    joined = scstab.tl.clear(anndata.concat([scored]), everything=True, copy=True)
    assert list(joined.obs.filter(like=KEY)) == [chosen]
    assert get.partitions(scored)["n_pcs_5"].equals(scored.obs[chosen])


def test_clear_after_concat_logs_kept_sweep_columns(scored, log):
    scstab.tl.resolution_sweep(scored, resolutions=[0.5], null=False, n_runs=2, **NO_PROGRESS)
    joined = anndata.concat([scored[:100], scored[100:]])
    scstab.tl.clear(joined, everything=True)
    assert list(joined.obs) == ["truth", "donor", "leiden", "resolution_sweep_0.5"]
    assert "Kept 'resolution_sweep_0.5'" in log.text


def test_edited_run_column_is_kept_and_ignored(scored):
    scstab.tl.seed(scored, **NO_PROGRESS)
    column, before = f"{KEY}_run_seed_1", get.pairs(scored)
    scored.obs[column] = "mine"
    assert get.pairs(scored).equals(before)
    with pytest.warns(UserWarning, match=f"'{column}' in .obs has been edited"):
        scstab.tl.seed(scored, engine="fast", **NO_PROGRESS)
    assert set(scored.obs[column]) == {"mine"}
    assert get.partitions(scored)["seed_1"].nunique() > 1


def test_reordered_or_deleted_graph_is_not_stale(scored):
    before, graph = get.summary(scored), scored.obsp["connectivities"]
    scored.obsp["connectivities"] = graph[:, ::-1][:, ::-1].tocsc()
    assert get.summary(scored).equals(before)
    scored.obsp = {}
    assert get.summary(scored).equals(before)


def test_disagreement_ignores_replaced_graph(scored):
    add_neighbors(scored, use=A.obsm["X_umap"])
    with pytest.warns(UserWarning, match=r"stale: obsp\['connectivities'\] changed"):
        assert get.disagreement(scored)["boundary_cells"].isna().all()


def test_changed_representation_drops_only_its_runs(scored):
    scored.obsm["X_scVI"] = scored.obsm["X_pca"][:, :6].copy()
    scstab.tl.representation(scored, use_rep="X_scVI", name="latent", snc=False, **NO_PROGRESS)
    scored.obsm["X_scVI"] += 1
    with pytest.warns(UserWarning, match="stale.*X_scVI"):
        assert len(get.summary(scored)) == 5
    scstab.tl.resolution(scored, **NO_PROGRESS)
    assert "latent" not in get.summary(scored).index
    assert len(get.summary(scored)) == 4


@pytest.mark.parametrize("renamed", ["leiden", "fine"])
def test_renamed_labels_keep_subcluster_result(adata, renamed):
    add_leiden(adata, restrict_to=("leiden", ["0", "1"]), out=A.obs["fine"])
    scstab.tl.set_reference(adata, "fine", restrict_to=("leiden", ["0", "1"]))
    scstab.tl.seed(adata, "fine", n_runs=1, **NO_PROGRESS)
    inside = adata.obs["leiden"].isin(["0", "1"])
    adata.obs[renamed] = adata.obs[renamed].cat.rename_categories(lambda name: f"type {name}")
    scstab.tl.compare(adata, "fine", partitions="truth")
    scstab.tl.resolution(adata, "fine", **NO_PROGRESS)
    assert list(get.summary(adata).index) == ["resolution", "seed", "custom"]
    assert adata.obs["fine_stability"].notna().equals(inside)


@pytest.mark.parametrize("uns_merge", ["same", "unique", "first", "only"])
@pytest.mark.parametrize("are_scored_separately", [False, True])
def test_tool_replaces_result_after_concat_with_uns_merge(adata, uns_merge, are_scored_separately):
    scstab.tl.seed(adata, **NO_PROGRESS)
    parts = [adata[:250].copy(), adata[250:].copy()]
    for part in parts if are_scored_separately else ():
        add_leiden(add_neighbors(part, use=A.obsm["X_pca"]))
        scstab.tl.resolution(part, **NO_PROGRESS)
    combined = anndata.concat(parts, uns_merge=uns_merge)
    add_leiden(add_neighbors(combined, use=A.obsm["X_pca"]), resolution=0.5)
    scstab.tl.n_neighbors(combined, **NO_PROGRESS)
    assert list(get.summary(combined).index) == ["n_neighbors"]
    assert not combined.obs.filter(regex="seed|resolution").shape[1]


def test_result_is_readable_after_concat_drops_empty_dictionaries(scored):
    combined = anndata.concat([scored[:250], scored[250:]], uns_merge="same")
    assert "skipped" not in combined.uns[KEY]["params"]
    assert get.summary(combined).equals(get.summary(scored))


def test_markers_of_previous_clustering_are_not_read(counts):
    scstab.tl.seed(counts, n_runs=1, **NO_PROGRESS)
    scstab.tl.markers(counts)
    previous_markers = counts.uns[KEY]["markers"]
    add_leiden(counts, resolution=2)
    scstab.tl.seed(counts, n_runs=1, **NO_PROGRESS)
    counts.uns[KEY]["markers"] = previous_markers  # as format version 2 kept them
    with pytest.raises(ValueError, match=r"scstab\.tl\.markers"):
        get.markers(counts)
