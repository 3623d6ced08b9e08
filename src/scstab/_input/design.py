"""The samples of a test between conditions: read them, and build their design matrix."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import linalg

from .._core.arguments import validate_list, validate_string
from .._core.labels import Labels, encode_labels
from .._core.messages import format_count, join_words, quote_names
from .._io.slots import read_column
from .._text.names import pluralize
from .columns import is_numeric, read_labels, read_numbers, read_user_obs

MIN_SAMPLES_PER_GROUP = 2
_BARE_VALUE = re.compile(r"true|false|yes|no|-?[\d.]+", re.IGNORECASE)


class ModelMatrices(NamedTuple):
    """The design matrix, with one row per sample. Together the two parts have full column rank."""

    nuisance: np.ndarray
    """The columns of the null model: the intercept, pairs and covariates."""
    tested: np.ndarray
    """The columns of the condition."""

    @property
    def full(self) -> np.ndarray:
        return np.hstack(self)


@dataclass(frozen=True, eq=False)
class Design:
    """The samples with their conditions. ``read_design`` validates them."""

    codes: np.ndarray
    """Each cell's row of ``samples``, or -1."""
    samples: pd.DataFrame
    """One row per sample. The model treats a categorical column as a factor, others as linear."""
    condition: str
    paired_by: str | None = None
    covariates: Sequence[str] = ()

    @property
    def is_trend(self) -> bool:
        """Whether the condition is a number, such as a dose."""
        return not isinstance(self.samples[self.condition].dtype, pd.CategoricalDtype)

    @cached_property
    def groups(self) -> tuple[str, ...]:
        """The compared conditions. Those of a trend are its lowest and highest value."""
        values = self.samples[self.condition]
        if self.is_trend:
            return f"{values.min():g}", f"{values.max():g}"
        return tuple(values.cat.categories)

    def format_group(self, group: str) -> str:
        """Return ``group``, after the condition's name if it is only a truth value or a number."""
        return f"{self.condition} = {group}" if _BARE_VALUE.fullmatch(group) else group

    def format_comparison(self) -> str:
        """Return the phrase that follows "differs"."""
        if self.is_trend:
            return f"with {self.condition}"
        return f"between {join_words(map(self.format_group, self.groups))}"

    def format_contrast(self) -> str:
        """Return the numerator and the denominator of a fold change."""
        groups = list(map(self.format_group, self.groups))
        if len(groups) > 2:
            return f"the highest over the lowest of {join_words(groups)}"
        return " over ".join(groups[::-1])

    def describe_comparison(self) -> str:
        """Return the phrase of the methods that follows "was"."""
        if self.is_trend:
            return (
                f"tested for a trend in '{self.condition}' ({' to '.join(self.groups)}; "
                f"{len(self.samples)} samples)"
            )
        sample_counts = self.samples[self.condition].value_counts(sort=False)
        groups = (f"{group} ({count} samples)" for group, count in sample_counts.items())
        return f"compared by '{self.condition}' between {join_words(groups)}"

    def describe_terms(self) -> list[str]:
        """Return a phrase of the methods for the pairs, and one for the covariates."""
        terms = [f"paired by '{self.paired_by}'"] if self.paired_by else []
        if self.covariates:
            names = join_words(f"'{name}'" for name in self.covariates)
            terms.append(f"adjusted for the {pluralize('covariate', len(self.covariates))} {names}")
        return terms

    @cached_property
    def group_rows(self) -> np.ndarray:
        """The values of the tested columns for each of ``groups``."""
        return np.eye(len(self.groups))[:, 1:]

    def select_samples(self, has_cells: np.ndarray) -> np.ndarray:
        """Return the rows of the samples with cells, less those that lost their whole pair.

        In a paired design, the rows are sorted by pair.
        """
        rows = np.flatnonzero(has_cells)
        if self.paired_by is None:
            return rows
        pairs = self.samples[self.paired_by].cat.codes.to_numpy()
        rows = rows[np.argsort(pairs[rows], kind="stable")]
        return rows[np.bincount(pairs[rows])[pairs[rows]] > 1]

    def encode_columns(self, names: Sequence[str]) -> np.ndarray:
        """Return an intercept, then indicators for factors and a 0-to-1 scale for numbers."""
        blocks = [np.ones(len(self.samples))]
        for name in names:
            values = self.samples[name]
            if isinstance(values.dtype, pd.CategoricalDtype):
                blocks.append(np.eye(len(values.cat.categories))[values.array.codes, 1:])
            else:
                numbers = values.to_numpy(float)
                blocks.append((numbers - numbers.min()) / (np.ptp(numbers) or 1))
        return np.column_stack(blocks)

    @property
    def nuisance_names(self) -> list[str]:
        return [name for name in (self.paired_by, *self.covariates) if name is not None]

    def is_confounded(self, names: Sequence[str], rows: np.ndarray | slice = slice(None)) -> bool:
        """Return whether the columns ``names`` determine some contrast of the condition."""
        without_condition, with_condition = (
            np.linalg.matrix_rank(self.encode_columns(columns)[rows])
            for columns in (names, [*names, self.condition])
        )
        return bool(with_condition - without_condition < len(self.groups) - 1)

    def build_matrices(self, rows: np.ndarray) -> ModelMatrices | None:
        """Return the design matrix of the samples ``rows``, or ``None`` if they allow no test."""
        group_sizes = self.samples[self.condition].iloc[rows].value_counts()
        is_replicated = self.is_trend or group_sizes.min() >= MIN_SAMPLES_PER_GROUP
        if not len(rows) or not is_replicated or self.is_confounded(self.nuisance_names, rows):
            return None
        matrices = ModelMatrices(
            linalg.orth(self.encode_columns(self.nuisance_names)[rows]),
            self.encode_columns([self.condition])[rows, 1:],
        )
        return matrices if matrices.full.shape[1] < len(rows) else None


def read_design(
    adata: AnnData,
    sample: str,
    condition: str,
    groups: Sequence[object] | None = None,
    paired_by: str | None = None,
    covariates: str | Iterable[str] | None = None,
    *,
    all_columns: bool = False,
) -> Design:
    """Return a design that can be tested, or raise an error that names the cause.

    With ``all_columns``, ``Design.samples`` also has every column that is constant in each sample.
    """
    covariates = validate_list("covariates", covariates, validate_string)
    if condition in (paired_by, *covariates) or paired_by in covariates:
        raise ValueError(
            f"condition={condition!r}, paired_by={paired_by!r} and covariates={covariates!r} must "
            "name different columns. Remove the repeated one from paired_by= or covariates=."
        )
    conditions = _read_factor(adata, condition, "condition")
    samples = read_samples(adata, sample).to_categorical()
    _check_one_condition_per_sample(samples, conditions, sample, condition)
    chosen = _select_groups(list(conditions.categories), condition, groups)
    is_trend = groups is None and len(chosen) > 2 and is_numeric(adata, condition)
    codes = np.where(conditions.isin(chosen), samples.codes, -1)
    samples = pd.Categorical.from_codes(codes, dtype=samples.dtype).remove_unused_categories()

    table = pd.DataFrame(index=pd.Index(samples.categories, dtype=object, name=sample))
    if all_columns:
        by_sample = read_user_obs(adata)[samples.notna()].groupby(samples.codes[samples.notna()])
        constant = by_sample.first().loc[:, (by_sample.nunique(dropna=False) == 1).all()]
        table = constant.set_axis(table.index).drop(columns=sample, errors="ignore")
    values = read_numbers(adata, condition) if is_trend else conditions
    table[condition] = _reduce_to_samples(values, samples, f"condition={condition!r}")
    for name in covariates if paired_by is None else [paired_by, *covariates]:
        parameter = "paired_by" if name == paired_by else "covariates"
        is_linear = name != paired_by and is_numeric(adata, name)
        values = read_numbers(adata, name) if is_linear else _read_factor(adata, name, parameter)
        table[name] = _reduce_to_samples(values, samples, f"{parameter}={name!r}")
    if not is_trend:
        table[condition] = table[condition].astype("category").cat.set_categories(chosen)

    design = Design(samples.codes, table, condition, paired_by, covariates)
    _check_design(design, sample)
    return design


def read_samples(adata: AnnData, sample: str, parameter: str = "sample") -> Labels:
    """Return each cell's sample. Any integers are identifiers, and blank labels are missing."""
    if is_numeric(adata, sample) and (read_numbers(adata, sample) % 1 > 0).any():
        return read_labels(adata, sample, parameter)  # raises: the column is a measurement
    return encode_labels(_read_factor(adata, sample, parameter))


def _read_factor(adata: AnnData, name: str, parameter: str) -> pd.Categorical:
    """Return a column as a categorical in which blank labels are missing.

    Unlike cluster labels, the values may be any numbers, such as doses or patient identifiers.
    """
    if is_numeric(adata, name):
        labels = encode_labels(read_column(adata, name).astype("category"))
    else:
        labels = read_labels(adata, name, parameter)
    blank_names = [label for label in labels.names if not label.strip()]
    return labels.to_categorical().remove_categories(blank_names)


def _reduce_to_samples(
    values: pd.Categorical | np.ndarray, samples: pd.Categorical, argument: str
) -> pd.Categorical | np.ndarray:
    """Return each sample's value, which all of its cells must share."""
    by_sample = pd.Series(values).groupby(samples)
    is_ambiguous = (by_sample.nunique(dropna=False) > 1) | (by_sample.count() == 0)
    if is_ambiguous.any():
        raise ValueError(
            f"All cells of a sample need the same value of {argument}, but those of "
            f"{quote_names(is_ambiguous.index[is_ambiguous], 3)} have several values or none. "
            "Pass a column that describes samples, not cells."
        )
    first = by_sample.first().array
    return first.remove_unused_categories() if isinstance(first, pd.Categorical) else first


def _select_groups(
    categories: list[str], condition: str, groups: Sequence[object] | None
) -> list[str]:
    if len(categories) < 2:
        raise ValueError(
            f"condition={condition!r} has {format_count(len(categories), 'value')}: "
            f"{quote_names(categories)}. Pass a column with two or more."
        )
    if groups is None:
        return categories
    names = encode_labels(list(groups)).names if pd.api.types.is_list_like(groups) else []
    if len(names) < 2 or not set(names) <= set(categories):
        raise ValueError(
            f"groups must be two or more different values of {condition!r}, not {groups!r}. Choose "
            f"from {quote_names(categories)}."
        )
    return names


def _check_one_condition_per_sample(
    samples: pd.Categorical, conditions: pd.Categorical, sample: str, condition: str
) -> None:
    condition_counts = pd.Series(conditions).groupby(samples).nunique()
    if len(mixed := condition_counts.index[condition_counts > 1]):
        raise ValueError(
            f"A sample must have one condition, but {quote_names(mixed, 3)} of sample={sample!r} "
            f"has cells with several values of condition={condition!r}. If these are donors, pass "
            f"as sample= a column that joins {sample!r} and {condition!r}, and "
            f"paired_by={sample!r}."
        )


def _check_design(design: Design, sample: str) -> None:
    """Raise unless the conditions are replicated, the pairs complete and the model estimable."""
    conditions, names = design.samples[design.condition], design.nuisance_names
    for group, sample_count in conditions.value_counts().items():
        if not design.is_trend and sample_count < MIN_SAMPLES_PER_GROUP:
            raise ValueError(
                f"The condition {group!r} has {format_count(sample_count, 'sample')} in "
                f"sample={sample!r}. Samples, not cells, are the replicates, and the test needs at "
                "least two in each condition. Pass a sample= column that identifies the "
                "replicates, or other groups=."
            )
    if (paired_by := design.paired_by) is not None:
        counts = pd.crosstab(design.samples[paired_by].array, conditions.array)
        if len(invalid := counts.index[(counts > 1).any(axis=1) | (counts.sum(axis=1) < 2)]):
            raise ValueError(
                f"The pairs are incomplete: each value of paired_by={paired_by!r} needs samples in "
                f"two or more conditions, and at most one in each, but {quote_names(invalid, 3)} "
                "does not. Set the condition of unpaired samples to NaN, which excludes them, or "
                "omit paired_by=."
            )
    if design.is_confounded(names):
        confounders = [name for name in names if design.is_confounded([name])] or names
        raise ValueError(
            f"condition={design.condition!r} is confounded with {quote_names(confounders)}, so no "
            "test can separate their effects. Remove that from covariates=; the difference may "
            "then be due to either."
        )
    if design.build_matrices(np.arange(len(design.samples))) is None:
        raise ValueError(
            f"The model of condition={design.condition!r} and {quote_names(names)} has as many "
            f"coefficients as there are samples ({len(design.samples)}), so the variance cannot "
            "be estimated. Pass fewer covariates=."
        )
