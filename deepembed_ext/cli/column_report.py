"""Prints how a fitted model reads each column, and which columns it dropped."""

from collections.abc import Iterable

from ..analytics.forecasting.forecaster import Forecaster
from ..analytics.parsing.labels import match_names
from ..analytics.parsing.text_format import TextFormat
from ..analytics.preprocessing.schema import Schema
from ..analytics.tabular.estimators import Classifier, Regressor


def _describe_format(text_format: TextFormat) -> list[str]:
    orders = {True: "day first", False: "month first", None: None}
    details = [
        text_format.unit and f"in {text_format.unit}",
        "decimal comma" if text_format.decimal == "," else None,
        text_format.date_format or orders[text_format.day_first],
    ]
    return list(filter(None, details))


def _describe_feature(schema: Schema, name: str) -> list[str]:
    if reason := schema.discarded_columns.get(name):
        return [f"dropped: {reason}"]
    details: list[str] = [schema.column_types[name]]
    if (vocabulary := schema.vocabularies.get(name)) is not None:
        details = [f"category, {len(vocabulary.labels):,} labels"]
        if vocabulary.case_sensitive:
            details.append("case-sensitive")
    if missing_fraction := schema.missing_fractions[name]:
        details.append(f"{missing_fraction:.1%} missing")
    return details


def print_column_report(
    model: Classifier | Regressor | Forecaster, file_columns: Iterable[str]
) -> None:
    """Prints a line for each column of `model`, then the `file_columns` that it does not use."""
    details: dict[str, list[str]]
    if isinstance(model, Forecaster):
        roles, covariates = model.encoder_.roles, model.encoder_.covariates
        details = {name: ["series id"] for name in roles.ids}
        details[roles.time] = ["time", f"steps of {model.encoder_.calendar}"]
        details[roles.target] = ["target", "number"]
        for role, encoder in zip(("static", "future", "past"), covariates.encoders, strict=True):
            for name in encoder.schema.column_types:
                details[name] = [role, *_describe_feature(encoder.schema, name)]
    else:
        details = {name: _describe_feature(model.encoder_.schema, name) for name in model.columns_}
        target_type = (
            f"{len(model.classes_):,} classes" if isinstance(model, Classifier) else "number"
        )
        details |= {name: ["target", target_type] for name in model.target_names_}
    for name, text_format in model.text_formats_.items():
        details[name] += _describe_format(text_format)
    renames = match_names(file_columns := list(file_columns), details)
    for name in file_columns:
        details.setdefault(renames.get(name, name), ["not a feature"])
    width = max(map(len, ["column", *details]))
    print(f"{'column':{width}}  read as")
    for name, entries in details.items():
        print(f"{name:{width}}  {', '.join(entries)}")
