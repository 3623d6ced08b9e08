"""The command's flags, which mirror the parameters of its calls: parse and format them."""

import argparse
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._core.errors import ToolCall

type _AddArgument = Callable[..., object]
type _Flags = dict[str, dict[str, Any]]

RECIPE_FLAGS: _Flags = {
    "resolution": {"type": float, "help": "by default the recorded one, or the closest"},
    "algorithm": {"choices": ["leiden", "louvain"]},
    "flavor": {"choices": ["igraph", "leidenalg", "networkit"]},
    "n_iterations": {"type": int, "metavar": "N"},
    "use_weights": {"action": argparse.BooleanOptionalAction},
    "neighbors_key": {"metavar": "KEY", "help": "the graph's entry in .uns"},
    "obsp": {"metavar": "KEY", "help": "the graph's entry in .obsp"},
    "use_rep": {"metavar": "KEY", "help": "the .obsm entry that was clustered, or X"},
    "n_pcs": {"type": int, "metavar": "N"},
    "n_neighbors": {"type": int, "metavar": "K"},
    "metric": {"metavar": "NAME"},
    "batch": {"nargs": "+", "metavar": "COLUMN", "help": "Harmony's; by default found by trial"},
    "steps": {"nargs": "+", "metavar": "COLUMN", "help": "the clusterings behind named labels"},
    "restrict_to": {"nargs": "+", "metavar": ("COLUMN", "CATEGORY"), "help": "for subclusters"},
}
MARKER_FLAGS: _Flags = {
    "method": {
        "choices": ["wilcoxon", "t-test", "t-test_overestim_var"],
        "help": "by default that of your own test",
    },
    "layer": {"metavar": "KEY", "help": "the normalised expression"},
    "use_raw": {"action": argparse.BooleanOptionalAction},
    "gene_symbols": {"metavar": "COLUMN", "help": "name the genes by this column of .var"},
}
DESIGN_FLAGS: _Flags = {
    "sample": {"metavar": "COLUMN", "help": "the biological replicates"},
    "condition": {"metavar": "COLUMN", "help": "test each cluster's share between conditions"},
    "groups": {"nargs": "+", "metavar": "VALUE", "help": "those to compare: A B gives B over A"},
    "paired_by": {"metavar": "COLUMN", "help": "has one sample in each condition"},
    "covariates": {"nargs": "+", "metavar": "COLUMN", "help": "adjust for these sample columns"},
}
GRID_RECIPE_FLAGS = ("use_rep", "n_pcs", "n_neighbors", "metric")
"""The recipe flags that ``--n-clusters`` passes to the grid search."""
_TOOLS_WITH_FLAGS = ("set_reference", "stability", "markers")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_REQUIRED_FLAGS = {
    "condition": "sample",
    "groups": "condition",
    "paired_by": "condition",
    "covariates": "condition",
    "differential_expression": "condition",
    "counts_layer": "differential_expression",
    **dict.fromkeys(MARKER_FLAGS, "markers"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"scstab: error: {message}. See scstab --help.\n")


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def select_options(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def parse_changes(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """Return the ``changes`` of ``tl.vary`` for the arguments of ``--vary``."""
    changes: dict[str, list[Any]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if not all([*key.split("."), *text.split(",")]) or key.count(".") > 1:
            raise ValueError(
                f"--vary needs STAGE.PARAMETER=VALUES, not {argument!r}. Separate the values by "
                "commas, as in harmony.theta=1,8."
            )
        values = list(map(_parse_value, text.split(",")))
        if "." not in key and values != [None]:
            raise ValueError(
                f"--vary {argument} names a whole stage, which only none can replace. Name one of "
                "its parameters, as in harmony.theta=1,8."
            )
        changes.setdefault(key, []).extend(values)
    return changes


def _parse_value(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    if "+" in text:
        return [_parse_value(item) for item in text.split("+") if item]
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    options = parser.parse_args(arguments)
    if options.demo == (options.file is not None):
        parser.error("give one file, or --demo")
    for name, required in _REQUIRED_FLAGS.items():
        if name == "gene_symbols" and options.differential_expression:
            continue
        if getattr(options, name) is not None and getattr(options, required) in (None, False):
            parser.error(f"{format_flag(name)} needs {format_flag(required)}")
    if options.n_clusters is not None:
        options.grid_search = True
        for name in ("reference", "reference_seed", "set_reference", *RECIPE_FLAGS):
            value = getattr(options, name)
            if name not in GRID_RECIPE_FLAGS and value is not None and value is not False:
                parser.error(f"--n-clusters makes the reference, so omit {format_flag(name)}")
    options.perturbations = options.perturbations and ",".join(options.perturbations).split(",")
    return options


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="scstab",
        usage="scstab [options] (FILE | --demo)",
        description="Score how far a clustering survives perturbations of the analysis. Prints the "
        "answer, and writes a report, a figure and the tables.",
    )
    _add_file_flags(parser.add_argument)
    _add_run_flags(parser.add_argument_group("the runs, as in scstab.tl.stability").add_argument)

    add = parser.add_argument_group("markers, as in scstab.tl.markers").add_argument
    add("--markers", action="store_true", help="rerun the marker test in every run")
    _add_flags(add, MARKER_FLAGS)

    add = parser.add_argument_group("composition, as in scstab.get.composition").add_argument
    _add_flags(add, DESIGN_FLAGS)

    add = parser.add_argument_group("genes, as in scstab.tl.differential_expression").add_argument
    add(
        "--differential-expression",
        action="store_true",
        default=None,
        help="test each cluster's genes between the conditions, in every run",
    )
    add("--counts-layer", metavar="KEY", help="the raw counts; by default they are searched for")

    add = parser.add_argument_group("settings, as in scstab.tl.grid_search").add_argument
    add("--grid-search", action="store_true", help="also score a grid of PCs, k and resolutions")
    add("--n-clusters", type=int, metavar="N", help="search for N clusters, and score those")

    add = parser.add_argument_group("the recipe, as in scstab.tl.set_reference").add_argument
    _add_flags(add, RECIPE_FLAGS)
    add("--reference-seed", type=int, metavar="SEED", help="the clusterer's random_state")
    add("--set-reference", action="store_true", help="call it even if none of these is given")
    return parser


def _add_flags(add: _AddArgument, flags: _Flags) -> None:
    for name, settings in flags.items():
        add(format_flag(name), **settings)


def _add_file_flags(add: _AddArgument) -> None:
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="an .h5ad file or a .zarr directory; never changed",
    )
    add("--demo", action="store_true", help="cluster and score the 700 cells that ship with scanpy")
    add("--reference", metavar="COLUMN", help="the clustering in .obs, if there are several")
    add(
        "--out",
        type=Path,
        default=Path("scstab-results"),
        metavar="DIRECTORY",
        help="default: %(default)s",
    )
    add("--write-h5ad", action="store_true", help="also write scored.h5ad")
    add("--annotation", metavar="COLUMN", help="score these cell types in place of the clusters")
    add("--qc", nargs="+", metavar="COLUMN", help="screen the clusters for these QC columns")
    add("--basis", metavar="KEY", help="the embedding to draw; by default the UMAP")
    add("--version", action="version", version=f"scstab {__version__}")


def _add_run_flags(add: _AddArgument) -> None:
    add(
        "--perturbations",
        nargs="+",
        metavar="NAME",
        help="of resolution, representation, subsample, n_neighbors, seed and integration_seed; "
        "by default the first four",
    )
    add(
        "--vary",
        nargs="+",
        metavar="KEY=VALUES",
        help="also run scstab.tl.vary, as in harmony.theta=1,8 regress_out=none; a+b is a list",
    )
    add(
        "--pipeline",
        choices=["standard"],
        help="score labels that no clustering in the file explains, against a standard pipeline",
    )
    add(
        "--embed",
        choices=["auto", "standard", "fixed"],
        default="auto",
        help="auto reruns the preprocessing where it can, and fixed keeps the stored coordinates",
    )
    add("--engine", choices=["auto", "exact", "fast", "scanpy"], default="auto")
    add(
        "--snc",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Steadiness and Cohesiveness",
    )
    add("--name", help="a prefix for the perturbations' names")
    add("--key-added", metavar="KEY")
    add("--store", choices=["obs", "obsm"], help="where scored.h5ad keeps the partitions")
    add("--random-state", type=int, default=0, metavar="SEED")
    add("--n-jobs", type=int, metavar="N", help="by default every usable core")
    add("--progress", action=argparse.BooleanOptionalAction, help="by default shown on a terminal")


def format_command_line(call: ToolCall, options: argparse.Namespace) -> str:
    """Return the user's command with ``call``'s arguments, or ``call`` if no flags match."""
    defaults = vars(_build_parser().parse_args([]))
    overrides = dict(call.options)
    if call.tool == "set_reference":
        overrides = _convert_to_recipe_flags(overrides)
    if call.tool not in _TOOLS_WITH_FLAGS or overrides.keys() - defaults.keys():
        return str(call)
    values = vars(options) | overrides | {"reference": call.reference or options.reference}
    file = values.pop("file")
    arguments = ["scstab"]
    if file is not None:
        arguments.append(os.curdir + os.sep + str(file) if str(file).startswith("-") else str(file))
    for name, value in values.items():
        if value is not None and value != defaults[name]:
            arguments += _format_flag_arguments(name, value)
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _convert_to_recipe_flags(stated: dict[str, Any]) -> dict[str, Any]:
    """Return every recipe flag, since the recommended call replaces all that were stated."""
    overrides: dict[str, Any] = dict.fromkeys([*RECIPE_FLAGS, "reference_seed"])
    for name, value in stated.items():
        if name == "restrict_to":
            value = [value[0], *value[1]]
        overrides["reference_seed" if name == "random_state" else name] = value
    has_flags = any(overrides[name] is not None for name in [*RECIPE_FLAGS, "reference_seed"])
    return overrides | {"set_reference": not has_flags}


def _format_flag_arguments(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [format_flag(name if value else f"no_{name}")]
    if isinstance(value, list):
        return [format_flag(name), *map(str, value)]
    arguments = [format_flag(name), str(value)]
    return ["=".join(arguments)] if str(value).startswith("-") else arguments
