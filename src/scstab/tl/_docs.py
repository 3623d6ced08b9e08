"""The parts of docstrings that the tools share."""

import inspect
from collections.abc import Callable
from typing import Any

_SECTIONS = {
    "reference": """\
adata
    The clustered cells.
reference
    The ``.obs`` column to score. It may be left out when there is exactly one clustering.""",
    "embed": """\
{pipeline}
embed
    How the runs on a subset of the cells obtain their coordinates. ``"auto"`` reruns each step
    of the pipeline. It keeps the stored output of a step that no replay confirms, and the result
    states why.
    ``"standard"`` does the same, but raises an error if no step can be rerun. ``"fixed"`` and
    ``None`` keep the stored coordinates. A function is your own preprocessing, from a private
    AnnData to a cells × dimensions array, of which the reference's ``n_pcs`` columns are used.
    Subclusters made in a second object repeat that object's preprocessing regardless.""",
    "pipeline": """\
pipeline
    The :class:`~scstab.Pipeline` that made the labels, usually :func:`scstab.get.pipeline` with a
    stage corrected. It is checked against the stored values, and saved for later calls. By default
    the saved one is used, or it is inferred. ``"standard"`` scores labels that no clustering
    explains against a standard pipeline, which may add ``obsm["X_pca_standard"]``.""",
    "options": """\
name
    What to call this perturbation. A call replaces the earlier runs of the same name only.
engine
    ``"exact"`` replays ``sc.tl.leiden`` exactly where the graph is kept, and uses scstab's kernels
    elsewhere. ``"auto"`` does so only while replay is cheap. ``"fast"`` always uses the kernels,
    and ``"scanpy"`` never. A function ``(adata, recipe) -> labels``
    is your own clusterer: see :class:`~scstab.Recipe`.
key_added
    The key of the result. By default ``f"{reference}_stability"``.
{store}
random_state
    An integer or a :class:`numpy.random.Generator`. It seeds subsamples, thinning, Harmony and the
    ``seed`` runs. Other runs keep the reference's clustering seed.
{progress_options}""",
    "progress_options": """\
n_jobs
    By default every usable core. Results do not depend on it.
progress
    Show a progress bar.
copy
    Return a copy, and leave ``adata`` as it is.""",
    "n_jobs_and_copy": """\
n_jobs
    By default every usable core. Results do not depend on it.
copy
    Return a copy, and leave ``adata`` as it is.""",
    "search_options": """\
embed
    ``"auto"`` reruns the preprocessing on each subsample, if it can for every representation.
    ``"standard"`` raises if it cannot. ``"fixed"`` keeps the stored coordinates.
engine
    ``"scanpy"`` clusters with scanpy, and the others with scstab's kernels.""",
    "store": """\
store
    Where the result keeps its partitions: ``"obs"``, a column each, or ``"obsm"``, one table, so
    that ``.obs`` gets only the scores. By default where it has kept them so far, or ``"obs"``.""",
    "returns": """\
Returns
-------
``None``, or the copy. With ``key`` for ``key_added``, it writes:

``obs[key]``, ``obs[f"{key}_ecs"]``
    Each cell's stability and element-centric similarity under its worst perturbation.
``obs[f"{key}_confidence"]``, ``obs[f"{key}_alternative"]``
    The share of a cell's runs that assign it to its label, and its most frequent other label.
``obs[f"{key}_{name}"]``
    Each cell's stability, averaged over this perturbation's runs.
``obs[f"{key}_run_{run}"]``, ``obs[f"{key}_reference"]``
    Each run's partition, and the labels that were scored.
``obsm[f"{key}_partitions"]``
    The controls' partitions. With ``store="obsm"``, also those two.
``obsm[f"scstab_{key}"]``
    A copy of the columns in ``.obs``, by which scstab detects those that you have edited.
``obsm[key]``, ``obsm[f"{key}_ecs"]``
    Both scores, cells × runs.
``uns[key]``
    The tables ``runs`` and ``clusters``, and ``params``.""",
}


def with_shared_docs[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace the placeholders in the docstring of ``function``, such as ``{options}``."""
    text = inspect.cleandoc(function.__doc__ or "")
    for name, section in _SECTIONS.items():
        text = text.replace(f"\n{{{name}}}", f"\n{section}")
    function.__doc__ = text
    return function
