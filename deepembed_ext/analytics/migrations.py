"""Upgrades the contents of older model files, as data, so that they predict exactly as before."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .core.serialization import FORMAT_VERSION
from .forecasting.relative_covariates import SeriesMedians
from .forecasting.smoother import Smoother

# A section's decoded values by stored name. Records nested in it are already upgraded.
type Fields = dict[str, Any]
type Migration = Callable[[Fields], Fields]


def _migrate_settings(fields: Fields) -> Fields:
    """Format 1 distinguished labels by letter case, so a refit must keep them distinct."""
    return fields | {"case_sensitive": True}


def _migrate_schema(fields: Fields) -> Fields:
    """Format 1 stored no missing fractions. With 1, an empty column is accepted, as it was."""
    identifiers = [name for name, entry in fields["vocabularies"].items() if not entry.labels]
    return fields | {
        "missing_fractions": dict.fromkeys(fields["kinds"], 1.0),
        "rare_fractions": dict.fromkeys(fields["vocabularies"], 1.0),
        "discarded_columns": dict.fromkeys(identifiers, "row identifier"),
    }


def _migrate_numeric_target(fields: Fields) -> Fields:
    """Format 1 had only the identity link, and dropped no outliers."""
    target_count = len(fields["names"])
    return fields | {
        "log_links": [None] * target_count,
        "inlier_bounds": np.tile([-np.inf, np.inf], (target_count, 1)),
        "quantile_shifts": np.zeros((target_count, len(fields["quantiles"].requested_levels))),
        "outlier_count": 0,
    }


def _migrate_target_encoding(fields: Fields) -> Fields:
    """Format 1 stored totals by key and fold, in cells numbered `key * 8 + fold`."""
    keys, key_indices = np.unique(fields["cells"] // 8, return_inverse=True)
    totals = np.zeros((len(fields["totals"]), len(keys)), np.float32)
    np.add.at(totals.T, key_indices, fields["totals"].T)  # in fold order, as format 1 summed them
    unchanged_fields = {name: fields[name] for name in ("columns", "scalers")}
    return unchanged_fields | {"keys": keys, "totals": totals}


def _migrate_series_encoder(fields: Fields) -> Fields:
    """Format 1 replaced no outliers, had no events, and forecast every step from any history."""
    id_vocabularies = fields["covariates"].ids
    return fields | {
        "smoother": Smoother(math.inf, False, 0.5, False, math.inf),
        "events": [],
        "series_medians": SeriesMedians.create_empty([]),
        "omits_unscheduled": False,
        "long_series_keys": np.zeros(0, np.int64),
        "max_trained_gap": math.inf,
        # Without ids the count was not stored. It only weights a later partial_fit.
        "value_count": int(id_vocabularies[0].counts.sum()) if id_vocabularies else 1000,
    }


# By source version, then by section: a stored record name, "<model>.settings" or "<model>.fitted".
_MIGRATIONS: dict[int, dict[str, Migration]] = {
    1: {
        **dict.fromkeys(
            ("Vocabulary", "Classes", "Roles"), lambda fields: fields | {"case_sensitive": True}
        ),
        "Classifier.settings": _migrate_settings,
        "Regressor.settings": _migrate_settings,
        "Forecaster.settings": lambda fields: _migrate_settings(fields) | {"missing": "unknown"},
        **dict.fromkeys(
            ("Classifier.fitted", "Regressor.fitted", "Forecaster.fitted"),
            lambda fields: fields | {"reference_": None, "text_formats_": {}},
        ),
        "Numbers": _migrate_numeric_target,
        "Statistic": _migrate_target_encoding,
        "Schema": _migrate_schema,
        "Calendar": lambda fields: fields | {"offset": None, "origin": 0},
        "Group": lambda fields: fields | {"relative_columns": [], "relative_scalers": []},
        "SeriesEncoder": _migrate_series_encoder,
        "Scaler": lambda fields: fields | {"z_limit": 1e9},
    },
}


def migrate_section(section_name: str, fields: Fields, version: int) -> Fields:
    """Returns the `fields` of a section of a file of format `version` in the current format."""
    for source_version in range(version, FORMAT_VERSION):
        if migration := _MIGRATIONS[source_version].get(section_name):
            fields = migration(fields)
    return fields
