import io
import os
import re
import signal
import subprocess
import sys
import time
import tracemalloc
from unittest.mock import patch

import anndata
import numpy as np
import pandas as pd
import psutil
import pytest
import scanpy as sc
from anndata.acc import A
from scipy import sparse
from support import (
    KEY,
    add_leiden,
    get_data_path,
    ignore_library_warnings,
    to_plain_values,
    write_and_read,
)

import scstab
from scstab._analyses.boundaries import clusters
from scstab._cli import job, main, outputs
from scstab._cli.h5ad import open_adata, write_adata
from scstab._cli.parser import format_command_line, parse_changes, parse_options
from scstab._core.errors import ToolCall
from scstab._core.files import stage_files

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs POSIX signals, limits or shell"
)

TABLES = ["per_cluster", "summary", "runs", "clusters", "cells", "boundaries"]
OUTPUTS = {
    outputs.MANIFEST_NAME,
    "report.html",
    "overview.png",
    *(f"{name}.csv" for name in TABLES),
}
SEED_ONLY = ["--perturbations", "seed"]


def split_with_shell(line):
    """The arguments that a real shell would pass."""
    script = f'scstab() {{ printf "%s\\n" "$@"; }}; {line}'
    return subprocess.check_output(["sh", "-c", script], text=True).splitlines()


@pytest.fixture
def save_input(adata, tmp_path):
    def save(name="cells.h5ad"):
        adata.write_h5ad(tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.fixture
def skip_drawing(monkeypatch):
    """Skip the page and the figure, which take most of the time. Return the summaries passed."""
    summaries = []

    def record_summary(_, summary, *__):
        summaries.append(summary)
        return ""

    monkeypatch.setattr(outputs, "render_page", record_summary)
    monkeypatch.setattr(outputs, "save_plot", lambda *_, **__: None)
    return summaries


@pytest.mark.usefixtures("skip_drawing")
def test_labels_are_escaped_in_csv(adata, save_input, tmp_path):
    names = ["=1+1", "<script>alert(1)</script>", "$x^$ a/b", "细胞 β", "@cmd", "-1", "plain"]
    adata.obs["leiden"] = adata.obs["leiden"].cat.rename_categories(lambda name: names[int(name)])
    assert main([save_input(), "--out", str(tmp_path), *SEED_ONLY]) == 0
    for table in ("clusters.csv", "cells.csv"):
        assert {"'=1+1", "'@cmd", "细胞 β"} <= set(pd.read_csv(tmp_path / table)["cluster"])


def test_demo_prints_answer_first_without_warning(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "scstab", "--demo"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stderr == ""
    assert re.match(r"\d+ of the \d+ clusters of 'leiden' are not reproducible", process.stdout)
    assert re.search(r"subsample +20 +0\.\d{3}", process.stdout)
    assert {path.name for path in (tmp_path / "scstab-results").iterdir()} == OUTPUTS


def test_command_equals_library(save_input, scored, tmp_path):
    source = save_input()
    before = (tmp_path / "cells.h5ad").read_bytes()
    assert (
        main([source, "--reference", "leiden", "--out", str(tmp_path / "a/b"), "--write-h5ad"]) == 0
    )
    assert {path.name for path in (tmp_path / "a/b").iterdir()} == OUTPUTS | {"scored.h5ad"}
    assert list(pd.read_csv(tmp_path / "a/b/runs.csv")["ari"]) == pytest.approx(
        list(scored.uns[KEY]["runs"]["ari"])
    )
    assert list(anndata.read_h5ad(tmp_path / "a/b/scored.h5ad").obs[KEY]) == list(scored.obs[KEY])
    assert (tmp_path / "cells.h5ad").read_bytes() == before


@pytest.fixture
def study(adata):
    """Eight mice, encoded before and after, with log-normalised genes in a layer."""
    generator = np.random.default_rng(0)
    counts = generator.poisson(np.exp(adata.obsm["X_pca"] @ generator.normal(0, 0.2, (10, 40))))
    adata.obs["mouse"] = generator.choice(list("abcdefgh"), adata.n_obs)
    adata.obs["time"] = generator.choice(["before", "after"], adata.n_obs)
    adata.obs["library"] = adata.obs["mouse"] + adata.obs["time"]
    adata.obs["depth"] = counts.sum(axis=1)
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "obsp", "uns")}
    layers = {"log": sparse.csr_matrix(np.log1p(counts), dtype="f4")}
    return anndata.AnnData(counts.astype("f4"), adata.obs, layers=layers, **slots)


def test_differential_expression_is_checked_before_the_runs_and_equals_library(
    study, skip_drawing, tmp_path, capsys
):
    study.obs["all"] = "cell"
    study.write_h5ad(tmp_path / "study.h5ad")
    flags = "--sample library --condition time --differential-expression --reference leiden"
    command = [str(tmp_path / "study.h5ad"), "--out", str(tmp_path), *SEED_ONLY, *flags.split()]
    with patch.object(job.tl, "stability", side_effect=AssertionError):
        assert main([*command, "--annotation", "time"]) == 1
        assert "No cluster can be tested" in capsys.readouterr().err
        assert main([*command, "--counts-layer", "log"]) == 1
        assert "negative or fractional" in capsys.readouterr().err

    assert main([*command, "--annotation", "all"]) == 0
    assert "Within 1 label, " in capsys.readouterr().out
    scstab.tl.stability(study, "leiden", perturbations="seed", progress=False)
    scstab.tl.differential_expression(study, sample="library", condition="time", annotation="all")
    expected = scstab.get.differential_expression(study).to_csv(lineterminator="\n")
    assert (tmp_path / "differential_expression.csv").read_text(encoding="utf-8") == expected


def test_vary_values_are_parsed():
    arguments = ["a.b=1,-.5,1e+3,True,none,inf", "a.c=RPL3+RPS6,RPL3+", "a=none", "a.b=x"]
    assert parse_changes(arguments) == {
        "a.b": [1, -0.5, 1000.0, True, None, "inf", "x"],
        "a.c": [["RPL3", "RPS6"], ["RPL3"]],
        "a": [None],
    }
    assert type(parse_changes(["a.b=1"])["a.b"][0]) is int


@pytest.mark.parametrize("argument", ["pca", "pca.n_comps=", "=1", "pca.=1", "a.b=1,,2", "pca=5"])
def test_malformed_vary_is_refused_before_the_file_is_read(argument, tmp_path, capsys):
    assert main([str(tmp_path / "missing.h5ad"), "--vary", argument]) == 1
    assert "as in harmony.theta=1,8" in capsys.readouterr().err


def test_vary_adds_its_runs_to_the_result(counts, skip_drawing, tmp_path):
    counts.write_h5ad(tmp_path / "cells.h5ad")
    flags = ["--out", str(tmp_path), *SEED_ONLY, "--vary", "pca.n_comps=3,5"]
    assert main([str(tmp_path / "cells.h5ad"), *flags]) == 0
    runs = pd.read_csv(tmp_path / "runs.csv", dtype=str).groupby("perturbation")["value"]
    assert list(runs.get_group("pca.n_comps")) == ["3", "5"]
    assert "seed" in runs.groups


def test_marker_composition_and_merge_files_equal_library(study, skip_drawing, tmp_path, capsys):
    study.write_h5ad(tmp_path / "study.h5ad")
    command = [str(tmp_path / "study.h5ad"), "--out", str(tmp_path), *SEED_ONLY]
    flags = (
        "--markers --layer log --qc depth --store obsm --write-h5ad --sample library "
        "--condition time --groups before after --paired-by mouse"
    )
    assert main(command + flags.split()) == 0
    design = {"sample": "library", "condition": "time", "groups": ["before", "after"]}
    design["paired_by"] = "mouse"
    (summary,) = skip_drawing
    assert (summary.sample, summary.options["composition"].paired_by) == ("library", "mouse")

    scstab.tl.stability(study, perturbations="seed", progress=False)
    scstab.tl.markers(study, layer="log")
    expected = {
        "markers": scstab.get.markers(study).reset_index(),
        "composition": scstab.get.composition(study, **design).reset_index(),
        "boundaries": scstab.get.boundaries(study, sample="library", qc="depth"),
        "per_cluster": scstab.get.clusters(
            study, by="cluster", sample="library", qc="depth"
        ).reset_index(),
    }
    for name, table in expected.items():
        written = (tmp_path / f"{name}.csv").read_text(encoding="utf-8")
        assert written == table.to_csv(index=False, lineterminator="\n"), name
    merged = pd.read_csv(tmp_path / "cells.csv", dtype=str)["merged"]
    assert list(merged) == list(scstab.get.merged(study))
    assert not anndata.read_h5ad(tmp_path / "scored.h5ad").obs.filter(like="_run_").size
    printed, findings = capsys.readouterr().out.splitlines(), scstab.get.findings(study)
    assert printed[0] == findings[0]
    assert [line for line in printed if line in findings] == findings

    assert main(command) == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.endswith("not from this run: composition.csv, markers.csv, scored.h5ad")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--markers", "raw counts.*layer='log'"),
        ("--markers --layer none", "no layers"),
        ("--markers --layer log --gene-symbols name", "not a column of .var"),
        ("--sample mouse --condition time", "'mouse'|'a'"),
        ("--sample library --condition time --groups before later", "later"),
        ("--sample depths", "--sample='depths' is not a column"),
        ("--qc absent", "--qc='absent' is not a column of .obs"),
    ],
)
def test_invalid_columns_are_rejected_before_runs(
    study, tmp_path, monkeypatch, capsys, flags, cause
):
    study.write_h5ad(tmp_path / "study.h5ad")
    monkeypatch.setattr(scstab.tl, "stability", None)
    assert main([str(tmp_path / "study.h5ad"), "--out", str(tmp_path), *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(cause, line)


@pytest.mark.parametrize(
    ("recorded", "cause"),
    [({"method": "logreg"}, "cannot repeat"), ({"layer": "gone"}, "no layers")],
)
def test_unsupported_marker_record_is_rejected_before_runs(
    study, tmp_path, monkeypatch, capsys, recorded, cause
):
    with ignore_library_warnings():
        sc.tl.rank_genes_groups(study, "leiden", layer="log", method="t-test")
    study.uns["rank_genes_groups"]["params"] |= recorded
    study.write_h5ad(tmp_path / "study.h5ad")
    monkeypatch.setattr(scstab.tl, "stability", None)
    assert main([str(tmp_path / "study.h5ad"), "--out", str(tmp_path), "--markers"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.usefixtures("skip_drawing")
def test_missing_boundaries_are_explained_once(adata, save_input, tmp_path, capsys):
    adata.obsm.clear()
    assert main([save_input(), "--out", str(tmp_path / "out"), *SEED_ONLY]) == 0
    assert len(re.findall("^No boundaries: .+", capsys.readouterr().out, re.MULTILINE)) == 1
    assert not (tmp_path / "out/boundaries.csv").exists()
    assert "merged" in pd.read_csv(tmp_path / "out/cells.csv")


@requires_posix
@pytest.mark.usefixtures("skip_drawing")
def test_error_ends_with_runnable_command(adata, save_input, tmp_path, capsys):
    adata.obs["leiden"] = adata.obs["leiden"].cat.rename_categories("T's $cell {}".format)
    add_leiden(adata, restrict_to=("leiden", ["T's $cell 0", "T's $cell 1"]), out=A.obs["fine (2)"])
    del adata.obs["leiden"]  # or both steps would be inferred
    out = tmp_path / "my results"
    assert (
        main([save_input("a b.h5ad"), "--out", str(out), *SEED_ONLY, "--reference", "fine (2)"])
        == 1
    )
    _, line = capsys.readouterr().err.splitlines()
    assert main(split_with_shell(line)) == 0
    assert list(pd.read_csv(out / "summary.csv")["perturbation"]) == ["seed"]


@requires_posix
@pytest.mark.parametrize(
    ("stated", "flags"),
    [
        ({}, "--set-reference"),
        ({"use_rep": "X pca", "random_state": 3}, "--use-rep 'X pca' --reference-seed 3"),
        ({"n_iterations": -1, "use_weights": False}, "--n-iterations=-1 --no-use-weights"),
        ({"restrict_to": ("a", ["1", "x;y"])}, "--restrict-to a 1 'x;y'"),
    ],
)
def test_recommended_call_replaces_recipe_flags_only(stated, flags):
    options = parse_options(["cells.h5ad", "--no-snc", "--resolution", "2"])
    line = format_command_line(ToolCall("set_reference", "-x", stated), options)
    assert line == f"scstab cells.h5ad --reference=-x --no-snc {flags}"
    assert parse_options(split_with_shell(line)).reference == "-x"


def test_call_without_flags_is_printed_as_python():
    call = ToolCall("clear", options={"everything": True})
    assert (
        format_command_line(call, parse_options(["--demo"]))
        == "scstab.tl.clear(adata, everything=True)"
    )


@pytest.mark.parametrize("write", [[], ["--write-h5ad"]])
def test_file_from_2018_is_scored(tmp_path, write):
    source = get_data_path("foreign/anndata06_pbmc68k_reduced.h5ad")
    with ignore_library_warnings():
        assert main([str(source), "--out", str(tmp_path), *write, *SEED_ONLY]) == 0
    assert list(pd.read_csv(tmp_path / "summary.csv")["reference"]) == ["louvain"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.h5ad"], "no file missing.h5ad"),
        (["notes.txt"], "Cannot read notes.txt"),
        (["cells.h5ad", "--reference", "x"], "--reference='x' is not a column"),
        (["cells.h5ad", "--annotation", "x"], "--annotation='x' is not a column"),
        (["cells.h5ad", "--perturbations", "depth"], "must be one of"),
        (["cells.h5ad", "--resolution", "-1"], "positive"),
        (["cells.h5ad", "--out", "notes.txt"], "is a file"),
        (["cells.h5ad", "--out", "notes.txt/out"], "Cannot write to"),
        (["cells.h5ad", "--n-jobs", "0"], "non-zero"),
        (["scored.h5ad", "--out", ".", "--write-h5ad"], "write over the input"),
    ],
)
def test_invalid_input_prints_one_line(save_input, tmp_path, monkeypatch, capsys, arguments, cause):
    save_input(), save_input("scored.h5ad")
    (tmp_path / "notes.txt").write_text("not cells")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scstab.tl, "stability", None)  # so no work is done first
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["cells.h5ad", "--demo"],
        ["--engine", "slow"],
        ["--demo", "--condition", "x"],
        ["--demo", "--no-use-raw"],
    ],
)
def test_invalid_flags_print_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.usefixtures("skip_drawing")
def test_write_failure_leaves_no_file(save_input, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(outputs, "_escape_formulas", full_disk)
    assert main([save_input(), "--out", str(tmp_path / "out"), *SEED_ONLY]) == 1
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_expression_is_read_lazily_and_written_whole(adata, tmp_path, name):
    matrix = np.random.default_rng(0).random((adata.n_obs, 5000), "f4")
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "obsp", "uns")}
    wide = anndata.AnnData(matrix, adata.obs, layers={"counts": sparse.csr_matrix(matrix)}, **slots)
    wide.raw, wide.obsm["activity"] = wide, matrix
    write_and_read(wide, tmp_path / name)
    tracemalloc.start()
    with open_adata(tmp_path / name) as opened:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        write_adata(opened, tmp_path / "copy.h5ad")
    assert peak < matrix.nbytes / 2
    copy = anndata.read_h5ad(tmp_path / "copy.h5ad")
    assert to_plain_values(copy.obs) == to_plain_values(adata.obs)
    for values in (copy.X, copy.raw.X, copy.layers["counts"].toarray(), copy.obsm["activity"]):
        np.testing.assert_array_equal(values, matrix)


@requires_posix
def test_full_disk_under_hdf5_raises_os_error(save_input, tmp_path):
    # A limit on the size of files stands in for the disk. In a process of its own, as it may crash.
    code = f"""if True:
        import anndata, resource
        from scstab._cli.h5ad import write_adata
        adata = anndata.read_h5ad({save_input()!r})
        # So many strings that HDF5 reads some of them back.
        adata.uns["names"] = {{f"table {{n}}": list(map(str, range(20_000))) for n in range(6)}}
        for limit in (100, 100_000, 2_000_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                write_adata(adata, {str(tmp_path / "out.h5ad")!r})
            except OSError as error:
                print(error.strerror)
    """
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert (process.stdout, process.stderr) == ("File too large\n" * 3, "")


@requires_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("where", ["plainly", "in a finalizer", "in an import"])
def test_signal_while_writing_leaves_no_file(
    save_input, tmp_path, monkeypatch, capsys, name, where
):
    number = signal.Signals[name]

    class Finalized:
        def __del__(self):
            signal.raise_signal(number)

    def interrupted(*_):
        with stage_files(tmp_path / "out") as scratch:
            (scratch / "report.html").touch()
            try:
                Finalized() if where == "in a finalizer" else signal.raise_signal(number)
            except KeyboardInterrupt:
                if where == "in an import":
                    raise ImportError from None
                raise
            for _ in range(6000):
                time.sleep(0.01)

    monkeypatch.setattr(job, "run_job", interrupted)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        assert main([save_input()]) == 128 + number
    finally:
        assert signal.signal(number, before) == signal.SIG_DFL
    assert capsys.readouterr().err == f"scstab: stopped by {name}.\n"
    assert not list((tmp_path / "out").iterdir())


@requires_posix
def test_sigterm_terminates_workers(adata, save_input, tmp_path):
    add_leiden(adata, flavor="leidenalg")
    code = (
        "from scstab._cli import main; from scstab._execute import replay; import time;"
        "replay._PROCESS_START_SECONDS = 0;"
        "replay.replay_partitions = lambda runs, graph, real=replay.replay_partitions: "
        "(print(flush=True), time.sleep(600)) if len(runs) > 1 else real(runs, graph);"
        "raise SystemExit(main())"
    )
    flags = [
        save_input(),
        "--out",
        str(tmp_path / "out"),
        *SEED_ONLY,
        "--engine",
        "exact",
        "--n-jobs",
        "2",
    ]
    with subprocess.Popen(
        [sys.executable, "-c", code, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()  # a worker is busy
        workers = psutil.Process(process.pid).children()
        process.terminate()
        try:
            _, errors = process.communicate(timeout=120)  # the workers hold these pipes too
        except subprocess.TimeoutExpired:
            for worker in workers:
                worker.kill()
            raise
    assert len(workers) >= 2
    assert (process.returncode, errors) == (143, b"scstab: stopped by SIGTERM.\n")


@pytest.mark.usefixtures("skip_drawing")
def test_non_utf8_console_gets_escapes(adata, save_input, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    assert main([save_input(), "--out", str(tmp_path / "β"), *SEED_ONLY]) == 0
    assert rb"\u03b2" in console.buffer.getvalue()


@pytest.mark.usefixtures("skip_drawing")
@pytest.mark.parametrize("has_previous_run", [False, True], ids=["foreign file", "edited file"])
def test_user_file_is_never_replaced(save_input, tmp_path, monkeypatch, capsys, has_previous_run):
    command = [save_input(), "--out", str(tmp_path), *SEED_ONLY]
    if has_previous_run:
        assert [main(command), main(command)] == [0, 0]
    (tmp_path / "clusters.csv").write_text("cluster,cell_type\n0,B cells\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(scstab.tl, "stability", None)  # fails if any run is attempted
    assert main(command) == 1
    assert str(tmp_path / "clusters.csv") in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_command_computes_boundaries_and_merges_once(save_input, tmp_path):
    with (
        patch.object(clusters, "read_geometry", wraps=clusters.read_geometry) as measure,
        patch.object(clusters, "Merger", wraps=clusters.Merger) as count_overlaps,
    ):
        assert main([save_input(), "--out", str(tmp_path / "out"), *SEED_ONLY]) == 0
    assert (measure.call_count, count_overlaps.call_count) == (1, 1)
