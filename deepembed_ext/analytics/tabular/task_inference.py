"""Chooses between classification and regression when the caller names neither."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd

from ..files import ParquetParts
from ..preprocessing.column_conversion import infer_column_type, to_labels


def infer_task(
    data: pd.DataFrame | ParquetParts, target_names: Sequence[str], has_quantiles: bool = False
) -> Literal["classify", "regress"]:
    """Infers the task from the target columns.

    Args:
        data: The training rows. A Parquet file is read only until a third label appears.
        target_names: The target columns.
        has_quantiles: Whether quantiles are requested, which implies regression.

    Returns:
        "classify" for a single target that is text or has at most two values, else "regress".
    """
    if has_quantiles or len(target_names) > 1:
        return "regress"
    chunks = [data] if isinstance(data, pd.DataFrame) else (table.values for table in data)
    labels: set[str] = set()
    for chunk in chunks:
        target = chunk[target_names[0]].dropna()
        labels.update(to_labels(target.drop_duplicates().iloc[:3])[1])
        if len(labels) > 2:
            return "classify" if infer_column_type(target) == "text" else "regress"
    return "classify"
