"""Read each cell's sample, and each sample's condition, pair and covariates."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analysis.sample_design import MIN_SAMPLES_PER_GROUP, Design
from .._core.arguments import validate_list, validate_string
from .._core.labels import Labels, encode_labels
from .._core.messages import format_count, quote_names
from .._io.slots import read_column
from .columns import read_labels, read_user_obs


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
    is_trend = groups is None and len(chosen) > 2 and _is_numeric(adata, condition)
    codes = np.where(conditions.isin(chosen), samples.codes, -1)
    samples = pd.Categorical.from_codes(codes, dtype=samples.dtype).remove_unused_categories()

    table = pd.DataFrame(index=pd.Index(samples.categories, dtype=object, name=sample))
    if all_columns:
        table = _read_constant_columns(adata, samples.codes).set_axis(table.index)
        table = table.drop(columns=sample, errors="ignore")
    values = _read_numbers(adata, condition) if is_trend else conditions
    table[condition] = _reduce_to_samples(values, samples, f"condition={condition!r}")
    columns = [] if paired_by is None else [(paired_by, "paired_by", False)]
    columns += [(name, "covariates", _is_numeric(adata, name)) for name in covariates]
    for name, parameter, is_numeric in columns:
        values = _read_numbers(adata, name) if is_numeric else _read_factor(adata, name, parameter)
        table[name] = _reduce_to_samples(values, samples, f"{parameter}={name!r}")
    if not is_trend:
        table[condition] = table[condition].astype("category").cat.set_categories(chosen)

    design = Design(samples.codes, table, condition, paired_by, covariates)
    _check_replicates(design, sample)
    if paired_by is not None:
        _check_pairs(design, paired_by)
    _check_estimable(design)
    return design


def read_samples(adata: AnnData, sample: str, parameter: str = "sample") -> Labels:
    """Return each cell's sample. Any integers are identifiers, and blank labels are missing."""
    if _is_numeric(adata, sample) and (_read_numbers(adata, sample) % 1 > 0).any():
        return read_labels(adata, sample, parameter)  # raises: the column is a measurement
    return encode_labels(_read_factor(adata, sample, parameter))


def _is_numeric(adata: AnnData, name: str) -> bool:
    is_column = isinstance(name, str) and name in adata.obs.columns
    return is_column and read_column(adata, name).dtype.kind in "fiu"


def _read_numbers(adata: AnnData, name: str) -> np.ndarray:
    numbers = read_column(adata, name).to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _read_factor(adata: AnnData, name: str, parameter: str) -> pd.Categorical:
    """Return a column as a categorical in which blank labels are missing.

    Unlike cluster labels, the values may be any numbers, such as doses or patient identifiers.
    """
    if _is_numeric(adata, name):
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


def _read_constant_columns(adata: AnnData, codes: np.ndarray) -> pd.DataFrame:
    by_sample = read_user_obs(adata)[codes >= 0].groupby(codes[codes >= 0])
    return by_sample.first().loc[:, (by_sample.nunique(dropna=False) == 1).all()]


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


def _check_replicates(design: Design, sample: str) -> None:
    if design.is_trend:
        return
    for group, sample_count in design.samples[design.condition].value_counts().items():
        if sample_count < MIN_SAMPLES_PER_GROUP:
            raise ValueError(
                f"The condition {group!r} has {format_count(sample_count, 'sample')} in "
                f"sample={sample!r}. Samples, not cells, are the replicates, and the test needs at "
                "least two in each condition. Pass a sample= column that identifies the "
                "replicates, or other groups=."
            )


def _check_pairs(design: Design, paired_by: str) -> None:
    sample_counts = pd.crosstab(
        design.samples[paired_by].array, design.samples[design.condition].array
    )
    is_invalid = (sample_counts > 1).any(axis=1) | (sample_counts.sum(axis=1) < 2)
    if is_invalid.any():
        raise ValueError(
            f"The pairs are incomplete: each value of paired_by={paired_by!r} needs samples in two "
            "or more conditions, and at most one in each, but "
            f"{quote_names(sample_counts.index[is_invalid], 3)} does not. Set the condition of "
            "unpaired samples to NaN, which excludes them, or omit paired_by=."
        )


def _check_estimable(design: Design) -> None:
    names = design.nuisance_names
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
