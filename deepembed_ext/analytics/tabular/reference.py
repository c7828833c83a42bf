"""The reference population of a Classifier or a Regressor."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from ..._utils.types import Array
from ..core.reference_population import (
    POPULATION_ROW_COUNT,
    SAMPLE_ROW_COUNT,
    ReferencePopulation,
    summarize_columns,
)
from ..preprocessing.schema import EncodedColumns, stack_columns
from .encoder import TableEncoder
from .row_keys import hash_rows
from .table_rows import TrainingTable


def summarize_table(
    table: TrainingTable, predict: Callable[[EncodedColumns], Array]
) -> ReferencePopulation:
    """Summarizes the rows of `table`."""
    schema, columns = table.schema, table.sample.columns
    # Sorting by content makes the result independent of the input row order.
    order = np.random.default_rng(0).permutation(np.argsort(hash_rows(columns)))
    sample = columns.take(order[:SAMPLE_ROW_COUNT])
    return ReferencePopulation.fit(
        sample,
        (list(schema.vocabularies), schema.get_numeric_source_columns()),
        predict(sample),
        summarize_columns(schema, columns.numbers),
        table.row_count,
    )


def sample_marginals(encoder: TableEncoder) -> ReferencePopulation:
    """For a format-1 model, samples independent columns from its category counts and knots."""
    rng, size = np.random.default_rng(0), POPULATION_ROW_COUNT
    levels = (np.arange(size) + 0.5) / size

    def sample_indices(counts: Array) -> Array:
        return rng.permutation(np.searchsorted(counts.cumsum(), levels * counts.sum()))

    codes = [
        sample_indices(np.concatenate([[0], vocabulary.counts]))
        for vocabulary in encoder.schema.vocabularies.values()
    ]
    z_scores = np.array(list(map(NormalDist().inv_cdf, levels)))
    numbers = []
    for column_index, scaler in enumerate(encoder.scalers):
        if (knots := encoder.knots.get(str(column_index))) is not None:
            numbers.append(knots.values[sample_indices(knots.counts)])
        elif encoder.uses_paper_architecture:
            numbers.append(scaler.mean + scaler.std * rng.permutation(z_scores))
        else:  # a constant column
            numbers.append(np.full(size, scaler.mean))
    number_matrix = stack_columns(numbers, size, np.float64).T
    return ReferencePopulation(
        stack_columns(codes, size, np.int32).T,
        number_matrix,
        summarize_columns(encoder.schema, number_matrix),
        size,
    )
