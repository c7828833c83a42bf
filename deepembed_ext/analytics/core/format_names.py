"""The record and field names in a model file, which do not change when Python names do."""

from typing import NamedTuple


class RecordNames(NamedTuple):
    stored_name: str
    class_name: str
    stored_fields: dict[str, str]  # by dataclass field


def _define_record(stored_name: str, class_name: str, fields: str) -> RecordNames:
    """Each word of `fields` is `stored_name:field_name`, or one name if the two are equal."""
    pairs = [word.split(":") for word in fields.split()]
    return RecordNames(stored_name, class_name, {pair[-1]: pair[0] for pair in pairs})


RECORDS = [
    _define_record(
        "Blueprint",
        "NetworkConfig",
        "network:architecture cardinalities dims:embedding_dims n_numeric:numeric_count "
        "hidden:hidden_size layers:layer_count outputs:output_count dropout",
    ),
    _define_record(
        "Calendar", "Calendar", "unit step zone time_of_day day roll day_first offset origin"
    ),
    _define_record(
        "Classes",
        "ClassTarget",
        "values:labels shares:class_priors shift:offsets rows:row_count case_sensitive",
    ),
    _define_record("Covariates", "Covariates", "ids static future past spans_years"),
    _define_record("Ensemble", "Ensemble", "blueprint:network_config weights curves"),
    _define_record(
        "Event",
        "Event",
        "is_categorical column_index value deviation_range effect_type slope series_keys "
        "series_slopes deviation_threshold",
    ),
    _define_record(
        "Group",
        "CovariateEncoder",
        "schema scalers with_gaps:missing_indicator_columns indicated:indicator_codes "
        "relative_columns relative_scalers",
    ),
    _define_record("Knots", "Knots", "values counts has_gaps:has_missing"),
    _define_record("LogLink", "LogLink", "shift scaler positive_fraction"),
    _define_record(
        "Newcomers", "ColdStartModel", "unit floor categories coefficients intercept spread:std"
    ),
    _define_record(
        "Numbers",
        "NumericTarget",
        "names scalers floors:lower_bounds quantiles shift:offsets rows:row_count "
        "log_links inlier_bounds quantile_shifts outlier_count",
    ),
    _define_record("Quantiles", "Quantiles", "asked:requested_levels widening:scale_factors"),
    _define_record("Reference", "ReferencePopulation", "codes numbers column_values row_count"),
    _define_record("Roles", "Roles", "ids time target static future past case_sensitive"),
    _define_record("Scaler", "Scaler", "mean spread:std z_limit"),
    _define_record(
        "Schema",
        "Schema",
        "kinds:column_types vocabularies zones:timezones day_first "
        "missing_fractions rare_fractions discarded_columns",
    ),
    _define_record(
        "SeriesEncoder",
        "SeriesEncoder",
        "roles calendar horizon seasons is_plain:uses_paper_architecture covariates "
        "has_gaps:has_missing newcomers:cold_start_model smoother events "
        "series_medians omits_unscheduled long_series_keys max_trained_gap value_count",
    ),
    _define_record("SeriesMedians", "SeriesMedians", "column_indices series_keys medians"),
    _define_record(
        "Smoother",
        "Smoother",
        "outlier_threshold replaces_only_extremes max_drift_fraction bridges_gaps "
        "min_counter_increases",
    ),
    _define_record(
        "Statistic",
        "TargetEncoding",
        "columns:column_indices keys totals scalers",
    ),
    _define_record(
        "TableEncoder",
        "TableEncoder",
        "schema is_plain:uses_paper_architecture scalers knots recurring:recurring_values "
        "statistics:target_encodings",
    ),
    _define_record("TextFormat", "TextFormat", "decimal unit day_first date_format"),
    _define_record("Vocabulary", "Vocabulary", "is_text labels counts case_sensitive"),
]
RECORDS_BY_CLASS_NAME = {record.class_name: record for record in RECORDS}
RECORDS_BY_STORED_NAME = {record.stored_name: record for record in RECORDS}
