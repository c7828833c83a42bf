"""Prepares the long tables that a user passes to a Forecaster."""

from collections.abc import Mapping

import pandas as pd

from ..parsing.text_format import TextFormat
from ..parsing.type_inference import ColumnType
from ..preprocessing.column_coverage import check_frame_coverage
from ..preprocessing.text_formats import infer_text_formats
from ..preprocessing.total_rows import find_ordinary_rows
from .covariates import Covariates, collect_static_values
from .encoder import SeriesEncoder
from .panel import Panel, Roles


def drop_total_rows(frame: pd.DataFrame, roles: Roles) -> pd.DataFrame:
    """Drops rows of totals. A table in which every row has its ids and a proper time has none."""
    if not {roles.time, *roles.ids} <= set(frame.columns):
        return frame
    times = frame[roles.time]
    # `frame.sum()` also adds up integer times.
    has_summed_time = times.dtype.kind in "iuf" and 2 * times.max() == times.sum()
    is_typed = times.dtype.kind in "iufM" or isinstance(times.dtype, pd.PeriodDtype)
    if (
        is_typed
        and not has_summed_time
        and not frame[[roles.time, *roles.ids]].isna().any(axis=None)
    ):
        return frame
    used_columns = frame[[name for name in roles.columns if name in frame.columns]]
    rows = find_ordinary_rows(used_columns, [roles.time, *roles.ids])
    return frame if rows is None else frame.iloc[rows].reset_index(drop=True).infer_objects()


def _list_discarded_columns(encoder: SeriesEncoder) -> list[str]:
    encoders = encoder.covariates.encoders
    return [name for entry in encoders for name in entry.schema.discarded_columns]


def add_discarded_columns(frame: pd.DataFrame, encoder: SeriesEncoder) -> pd.DataFrame:
    """Adds the absent covariates that the model discarded, as missing values."""
    absent_names = [name for name in _list_discarded_columns(encoder) if name not in frame.columns]
    return frame.reindex(columns=[*frame.columns, *absent_names]) if absent_names else frame


def infer_series_formats(
    frame: pd.DataFrame, column_types: Mapping[str, ColumnType], encoder: SeriesEncoder
) -> dict[str, TextFormat]:
    """Returns the text formats of the columns that the model uses."""
    discarded = _list_discarded_columns(encoder)
    return infer_text_formats(
        frame, {name: column_types[name] for name in column_types if name not in discarded}
    )


def check_covariate_coverage(covariates: Covariates, panel: Panel) -> None:
    """Raises ValueError if a covariate is wholly empty or unknown in the history or the future."""
    if covariates.static.schema.required_columns:
        check_frame_coverage(covariates.static.schema, collect_static_values(panel))
    check_frame_coverage(covariates.past.schema, panel.frames[0])
    for frame in panel.frames:
        check_frame_coverage(covariates.future.schema, frame)
