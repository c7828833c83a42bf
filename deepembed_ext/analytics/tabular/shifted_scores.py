"""Scores on new entities and on the latest dates, which a random validation split overestimates.

Each comes from one more network, trained without those rows.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.util import hash_array

from ..._utils.types import Array
from ..core.scores import Scores
from ..core.training_config import TrainingConfig
from ..preprocessing.rare_categories import find_frequent_codes
from ..preprocessing.schema import EncodedColumns, Schema
from .leaking_columns import count_distinct_integers
from .row_keys import hash_to_unit_interval, mark_first_occurrences
from .table_rows import TableRows, TrainingTable
from .targets import Target
from .training import TableTrainer, score_rows

_MIN_ROWS = 100
_MAX_ROWS = 20_000  # on each side of a split
_HELD_OUT_FRACTION = 0.2
_MIN_ENTITY_COUNT = 20
# The fraction of the target's variance that an entity column must explain.
_MIN_ENTITY_EFFECT = 0.1
_MIN_ENTITY_Z_SCORE = 4


def compute_shifted_scores(
    config: TrainingConfig, table: TrainingTable, columns: EncodedColumns, target: Target
) -> Scores:
    """Returns scores named like "RMSE on unseen patient" and "RMSE on latest date".

    `columns` are those of `table.sample`, with the codes of rare categories too.
    """
    rows = table.sample
    scores: Scores = {}
    if len(rows.targets) < _MIN_ROWS:
        return {}
    config = replace(
        config, ensemble_size=1, checkpoint_directory=None, distributed=False, progress=False
    )
    for description, is_held_out, sampling_keys in _generate_splits(table, columns, target):
        if config.deadline is not None and time.perf_counter() > config.deadline:
            break
        training_rows, test_rows = (
            _sample_rows(rows, mask, sampling_keys) for mask in (~is_held_out, is_held_out)
        )
        if not (training_rows.weights.any() and len(test_rows.targets)):
            continue
        code_maps = []
        for vocabulary, codes in zip(
            table.schema.vocabularies.values(), training_rows.codes.T, strict=True
        ):
            if table.keeps_rare_categories:
                is_known = np.bincount(codes, minlength=len(vocabulary)) > 0
            else:
                is_known = find_frequent_codes(codes, training_rows.identities, len(vocabulary))
            code_maps.append(np.arange(len(vocabulary)) * is_known)
        training_table = replace(
            table,
            sample=training_rows.map_codes(code_maps),
            row_count=len(training_rows.targets),
            read_chunks=None,
        )
        result = TableTrainer(config, training_table, target, None).fit()
        split_scores = score_rows(result, test_rows.map_codes(code_maps))
        scores |= {f"{name} on {description}": pair for name, pair in split_scores.items()}
    return scores


def _generate_splits(
    table: TrainingTable, columns: EncodedColumns, target: Target
) -> Iterator[tuple[str, Array, Array]]:
    """Yields a description, the mask of the held-out rows, and the keys to sample rows by."""
    rows, schema = table.sample, table.schema
    if not table.has_groups:
        is_distinct = mark_first_occurrences(rows.identities)
        centered_target = target.compute_centered_targets(rows.targets)[0, is_distinct]
        candidates = dict(_iterate_discrete_columns(schema, columns))
        effects = {
            name: _estimate_entity_effect(values[is_distinct], centered_target)
            for name, values in candidates.items()
        }
        if max(effects.values(), default=0) > _MIN_ENTITY_EFFECT:
            name = max(effects, key=effects.__getitem__)
            entity_indices, entities = pd.factorize(candidates[name], True, use_na_sentinel=False)
            ranks = hash_array(np.arange(len(entities))).argsort().argsort()
            is_held_out = ranks[entity_indices] < _HELD_OUT_FRACTION * len(entities)
            yield f"unseen {name}", is_held_out, entity_indices
    sources = schema.get_numeric_source_columns()
    dates = {
        name: columns.numbers[:, sources.index(name)]
        for name in schema.timezones
        if name not in schema.discarded_columns
    }
    dates = {name: days for name, days in dates.items() if not np.isnan(days).all()}
    if dates:
        name = max(dates, key=lambda name: np.nanmedian(dates[name]))  # not a date of birth
        days = dates[name]
        cutoff = np.nanquantile(days, 1 - _HELD_OUT_FRACTION, method="lower")
        is_held_out = days > cutoff if cutoff < np.nanmax(days) else days == cutoff
        yield f"latest {name}", is_held_out, rows.split_keys


def _iterate_discrete_columns(
    schema: Schema, columns: EncodedColumns
) -> Iterator[tuple[str, Array]]:
    yield from zip(schema.vocabularies, columns.codes.T, strict=True)
    for name, values in zip(schema.get_numeric_source_columns(), columns.numbers.T, strict=True):
        if name not in schema.timezones and count_distinct_integers(values):
            yield name, values


def _estimate_entity_effect(values: Array, target: Array) -> float:
    """Returns the fraction of the variance of `target` that is specific to each of `values`.

    It compares the means of adjacent values, so a smooth effect, such as that of an age, gives 0.
    """
    indices = pd.factorize(values, sort=True, use_na_sentinel=False)[0]
    counts = np.bincount(indices)
    is_repeated = counts > 1
    entity_count = is_repeated.sum()
    if entity_count < _MIN_ENTITY_COUNT or 2 * counts[is_repeated].sum() < len(values):
        return 0.0
    means = np.bincount(indices, target) / counts
    within_variance = np.square(target - means[indices]).sum() / (len(values) - len(counts))
    means, counts = means[is_repeated], counts[is_repeated]
    weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
    # Without an entity effect, each weighted squared difference has a mean of `within_variance`.
    excess = (weights * np.square(np.diff(means))).mean() - within_variance
    standard_error = within_variance * np.sqrt(3 / entity_count + 2 / (counts - 1).sum())
    if excess <= _MIN_ENTITY_Z_SCORE * standard_error:
        return 0.0
    return float(excess / (2 * weights.mean()) / target.var())


def _sample_rows(rows: TableRows, mask: Array, keys: Array) -> TableRows:
    """Selects about _MAX_ROWS of the rows in `mask`. Rows with equal `keys` stay together."""
    if mask.sum() > _MAX_ROWS:
        # Hashing twice makes this independent of the validation split of the same keys.
        priorities = hash_to_unit_interval(hash_array(keys))
        mask = mask & (priorities <= np.partition(priorities[mask], _MAX_ROWS)[_MAX_ROWS])
    return rows.select_rows(mask)
