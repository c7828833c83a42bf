"""Type aliases for the arguments of the estimators."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from narwhals.stable.v2.typing import IntoFrame
from numpy.typing import ArrayLike

from ..._utils.types import StrPath
from ..files import ParquetParts

# A pandas DataFrame, or any eager or lazy table that Narwhals supports, such as Polars or Arrow.
type DataFrameLike = pd.DataFrame | IntoFrame
# `X`: a table, a two-dimensional array, or a CSV, Excel or Parquet file.
type FeaturesLike = DataFrameLike | ArrayLike | StrPath | ParquetParts
# `y`: the target values, or the names of one or more columns of `X`.
type TargetsLike = DataFrameLike | pd.Series | ArrayLike | str | Sequence[str]
# `sample_weight`: one weight per row, or the name of a column of `X`.
type WeightsLike = pd.Series | ArrayLike | str | None
# `groups`: one label per row, or the name of a column of `X`.
type GroupsLike = pd.Series | ArrayLike | str | None
# `eval_set`: a pair (X, y), or a list of one pair.
type EvalSetLike = tuple[FeaturesLike, TargetsLike] | list[tuple[FeaturesLike, TargetsLike]] | None
type RandomStateLike = int | np.random.RandomState | None
