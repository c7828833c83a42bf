"""Bayesian optimization of an estimator's parameters with Optuna. Requires the extra "tune"."""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from ..._utils.atomic_write import check_writable
from ..._utils.types import StrPath
from ..._utils.validation import check_count
from ..core.base_estimator import RUNTIME_PARAMETERS
from ..core.scores import Scores
from ..core.types import FeaturesLike, GroupsLike, TargetsLike, WeightsLike
from ..forecasting.forecaster import Forecaster
from ..tabular.estimators import Classifier, Regressor
from .cross_validation import Folds, create_series_folds, create_table_folds

try:
    import optuna
    from optuna.distributions import (
        BaseDistribution,
        CategoricalDistribution,
        FloatDistribution,
        IntDistribution,
    )
    from optuna.trial import FrozenTrial, TrialState
    from sqlalchemy.engine import URL
    from sqlalchemy.exc import DatabaseError
    from sqlalchemy.pool import NullPool
except ImportError:
    raise ImportError('tuning needs optuna: in the checkout, run pip install ".[tune]"') from None

type Estimator = Classifier | Regressor | Forecaster
# For each parameter, a range (low, high) or a list of choices.
type SearchSpace = Mapping[str, tuple[float, float] | list[Any]]

DEFAULT_SPACE: SearchSpace = {
    "learning_rate": (3e-4, 3e-2),
    "weight_decay": (1e-3, 3.0),
    "dropout": (0.0, 0.5),
    "hidden": (16, 256),
    "layers": (1, 3),
}
_DEFAULT_TRIAL_COUNT = 30
_TRIALS_BEFORE_GAUSSIAN_PROCESS = 6
_TRIALS_BEFORE_PRUNING = 3
_MAXIMIZED_METRICS = ("accuracy", "AUC")
# The first metric of each estimator is its default.
_METRICS = {
    Classifier: ("log loss", *_MAXIMIZED_METRICS),
    Regressor: ("RMSE", "MAE"),
    Forecaster: ("MAE", "RMSE", "sMAPE"),
}


class TuningResult[Model](NamedTuple):
    """The result of `tune`.

    Attributes:
        model: a copy of the estimator with the best parameters, fitted if `refit` is true.
        settings: the best value of each parameter in the search space.
        metric: the name of the optimized metric.
        score: the mean of that metric over the folds of the best trial.
        trials: one row per trial, with the columns "score", "state" ("complete", "pruned" or
            "diverged"), "folds" (the number scored) and each searched parameter.
    """

    model: Model
    settings: dict[str, Any]
    metric: str
    score: float
    trials: pd.DataFrame


def tune[Model: Estimator](
    model: Model,
    X: FeaturesLike,
    y: TargetsLike | None = None,
    *,
    sample_weight: WeightsLike = None,
    groups: GroupsLike = None,
    space: SearchSpace | None = None,
    trials: int | None = None,
    time_budget: float | None = None,
    folds: int = 3,
    metric: str | None = None,
    storage: StrPath | None = None,
    sampler: str = "gp",
    refit: bool = True,
    seed: int = 0,
    progress: bool | None = None,
) -> TuningResult[Model]:
    """Searches for the parameters with the best cross-validation score.

    Args:
        model: a Classifier, Regressor or Forecaster, which is not modified. The first trial uses
            its parameter values, where they lie in `space`.
        X: the features, as for `model.fit`, or the history of a Forecaster.
        y: the target values, or their column names in `X`. None for a Forecaster.
        sample_weight: row weights for the fits, as for `model.fit`. The scores are unweighted.
        groups: as for `model.fit`. The rows of a group are in one fold, as copies of a row are.
        space: for each parameter name, a range `(low, high)` or a list of choices. Integer bounds
            give integers, and a positive range that spans a factor of 10 or more is log-uniform.
            By default it covers learning_rate, weight_decay, dropout, hidden and layers.
        trials: the total number of trials, including those in `storage`. By default 30, or
            unlimited with `time_budget`.
        time_budget: the time limit of the search in seconds, excluding the final fit.
        folds: the number of cross-validation folds.
        metric: a metric of `model.scores`. By default "log loss" for a Classifier, "RMSE" for a
            Regressor and "MAE" for a Forecaster.
        storage: an SQLite file that stores the trials, so that repeating the call resumes it.
        sampler: "gp" for a Gaussian process with expected improvement, or "random".
        refit: whether to fit the returned model on all the data.
        seed: seeds the sampler and the folds, and the trials' fits if `model.random_state` is not
            an integer.
        progress: whether to show a progress bar. None shows it only on a terminal.

    Returns:
        A named tuple of `model` (a copy with the best parameters), `settings` (those parameters),
        `metric`, `score` (the best mean over the folds) and `trials` (a DataFrame of all trials).
    """
    start_time = time.perf_counter()
    metric = _resolve_metric(model, metric)
    is_forecaster = isinstance(model, Forecaster)
    check_count("folds", folds, 1 if is_forecaster else 2)
    check_count("seed", seed, 0)
    if trials is not None:
        check_count("trials", trials)
    if time_budget is not None and not 0 < time_budget < math.inf:
        raise ValueError(f"time_budget must be a positive number, but is {time_budget!r}")
    if sampler not in ("gp", "random"):
        raise ValueError(f"sampler must be 'gp' or 'random', but is {sampler!r}")
    if is_forecaster and (y is not None or sample_weight is not None or groups is not None):
        raise ValueError("a Forecaster takes only its history, with no y, sample_weight or groups")
    space = _select_default_space(model) if space is None else space
    distributions = _create_distributions(model, space)
    splits: Folds[Any]
    if isinstance(model, Forecaster):
        splits = create_series_folds(model, X, folds)
    else:
        splits = create_table_folds(model, X, y, sample_weight, folds, seed, groups)
    overrides: dict[str, Any] = {"checkpoint": None, "distributed": False, "progress": False}
    # The folds have no totals, and one of them may well hold only new categories.
    overrides |= {"keep_totals": True, "allow_unknown": True}
    # One seed for all trials reduces the noise in the differences between them.
    if not isinstance(model.random_state, Integral):
        overrides["random_state"] = seed
    base_model = model.clone_with_parameters(overrides)

    max_trial_count = trials or (math.inf if time_budget else _DEFAULT_TRIAL_COUNT)
    deadline = start_time + (time_budget or math.inf)
    search_arguments = sorted(space.items()), metric, sampler, seed
    with _open_study(storage, _compute_study_name(base_model, splits, search_arguments)) as study:
        finished_trials = _get_finished_trials(study)
        with tqdm(
            total=max_trial_count,
            initial=len(finished_trials),
            disable=None if progress is None else not progress,
            unit="trial",
        ) as progress_bar:
            while len(finished_trials) < max_trial_count and time.perf_counter() < deadline:
                study.sampler = _create_sampler(sampler, seed, len(finished_trials))
                if not finished_trials:
                    study.enqueue_trial(_select_parameters_in_space(base_model, space))
                trial = study.ask(distributions)
                candidate = model.clone_with_parameters(overrides | trial.params)
                losses = _cross_validate(candidate, splits, metric, finished_trials, deadline)
                if losses is None:
                    study.tell(trial, state=TrialState.FAIL)
                    break
                trial.set_user_attr("losses", losses)
                study.tell(trial, _estimate_mean_loss(losses, folds, finished_trials))
                finished_trials = _get_finished_trials(study)
                progress_bar.update()
    if not finished_trials:
        raise ValueError(
            f"no trial ended in {time_budget:g} s: increase time_budget, or reduce members or folds"
        )
    summaries = [_summarize_trial(trial, folds, metric) for trial in finished_trials]
    complete_trials = [trial for trial in finished_trials if len(_get_losses(trial)) == folds]
    best_trial = min(complete_trials, key=lambda trial: trial.values)
    best_model = model.clone_with_parameters(best_trial.params)
    if refit:
        options: dict[str, Any] = {} if groups is None else {"groups": groups}
        best_model.fit(*([X] if is_forecaster else [X, y, sample_weight]), **options)
    return TuningResult(
        model=best_model,
        settings=best_trial.params,
        metric=metric,
        score=_summarize_trial(best_trial, folds, metric)["score"],
        trials=pd.DataFrame(summaries).rename_axis("trial"),
    )


def _resolve_metric(model: object, metric: str | None) -> str:
    for estimator_class, metrics in _METRICS.items():
        if isinstance(model, estimator_class):
            if metric is not None and metric not in metrics:
                raise ValueError(f"metric must be one of {list(metrics)}, but is {metric!r}")
            return metric or metrics[0]
    raise TypeError(
        f"model must be a Classifier, Regressor or Forecaster, but is a {type(model).__name__}"
    )


def _select_default_space(model: Estimator) -> SearchSpace:
    """Omits the parameters that a subclass does not expose, unless that would omit all of them."""
    exposed_names = model.get_params()
    space = {name: domain for name, domain in DEFAULT_SPACE.items() if name in exposed_names}
    return space or DEFAULT_SPACE


def _create_distributions(model: Estimator, space: SearchSpace) -> dict[str, BaseDistribution]:
    if not space:
        raise ValueError("space must name at least one parameter, but is empty")
    distributions = {}
    for name, domain in space.items():
        distributions[name] = _create_distribution(name, domain)
        for value in domain:  # raises now rather than in a later trial
            model.clone_with_parameters({name: value}).validate_parameters()
    return distributions


def _create_distribution(name: str, domain: object) -> BaseDistribution:
    if isinstance(domain, list) and domain:
        return CategoricalDistribution(domain)
    if isinstance(domain, tuple) and len(domain) == 2:
        low, high = domain
        if all(isinstance(bound, Real) for bound in domain) and low < high:
            is_integer = all(isinstance(bound, Integral) for bound in domain)
            distribution_class = IntDistribution if is_integer else FloatDistribution
            return distribution_class(low, high, log=0 < 10 * low <= high)
    raise ValueError(f"space[{name!r}] must be (low, high) or a list of choices, but is {domain!r}")


def _select_parameters_in_space(model: Estimator, space: SearchSpace) -> dict[str, Any]:
    parameters, selected_parameters = model.get_model_parameters() | model.get_params(), {}
    for name, domain in space.items():
        value = parameters[name]
        if isinstance(domain, list):
            is_in_domain = value in domain
        else:
            is_in_domain = isinstance(value, Real) and domain[0] <= float(value) <= domain[1]
        if is_in_domain:
            selected_parameters[name] = value
    return selected_parameters


def _compute_study_name(model: Estimator, splits: Folds[Any], search_arguments: object) -> str:
    """Hashes the whole search, so that a different search does not reuse its stored trials."""
    parameters = model.get_params() | model.get_model_parameters()
    parameters = {name: parameters[name] for name in parameters if name not in RUNTIME_PARAMETERS}
    description = repr((parameters, len(splits.scorers), search_arguments))
    digest = hashlib.sha256(description.encode())
    digest.update(pd.util.hash_pandas_object(splits.data, index=False).to_numpy().tobytes())
    return f"{type(model).__name__}-{digest.hexdigest()[:16]}"


def _format_storage_url(path: StrPath) -> str:
    """Returns the SQLAlchemy URL of exactly this file, whatever characters its path contains."""
    # SQLite decodes the path of a "file:" URI. Whether SQLAlchemy adds and removes another level of
    # encoding depends on its version, so its own class renders the URL.
    uri = Path(path).absolute().as_uri()
    return URL.create("sqlite", database=uri, query={"uri": "true"}).render_as_string()


@contextmanager
def _open_study(storage_path: StrPath | None, study_name: str) -> Iterator[optuna.Study]:
    previous_verbosity, storage = optuna.logging.get_verbosity(), None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        if storage_path is not None:
            check_writable(storage_path)
            # A pool would keep its connection open if this constructor raises.
            storage = optuna.storages.RDBStorage(
                _format_storage_url(storage_path), engine_kwargs={"poolclass": NullPool}
            )
        study = optuna.create_study(storage=storage, study_name=study_name, load_if_exists=True)
        # The sampler would treat an interrupted trial as pending.
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(trial.number, state=TrialState.FAIL)
        yield study
    except DatabaseError as error:
        raise ValueError(f"storage {storage_path} cannot keep the trials: {error.orig}") from None
    finally:
        optuna.logging.set_verbosity(previous_verbosity)
        if storage is not None:
            storage.remove_session()
            storage.engine.dispose()


def _create_sampler(name: str, seed: int, trial_index: int) -> optuna.samplers.BaseSampler:
    """Each trial has a separate sampler, so that a resumed search equals an uninterrupted one."""
    trial_seed = int(np.random.default_rng([seed, trial_index]).integers(2**31))
    if name == "random":
        return optuna.samplers.RandomSampler(trial_seed)
    return optuna.samplers.GPSampler(
        seed=trial_seed, n_startup_trials=_TRIALS_BEFORE_GAUSSIAN_PROCESS
    )


def _get_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Includes pruned and diverged trials; see `_estimate_mean_loss`."""
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _get_losses(trial: FrozenTrial) -> list[float]:
    return trial.user_attrs["losses"]


def _compute_median_loss(trials: list[FrozenTrial], fold_count: int) -> float:
    """Returns the median over trials of the mean loss on their first `fold_count` folds."""
    fold_losses = [
        losses[:fold_count] for losses in map(_get_losses, trials) if len(losses) >= fold_count
    ]
    return float(np.median(np.mean(fold_losses, 1)))


def _cross_validate[Model: Estimator](
    model: Model,
    splits: Folds[Model],
    metric: str,
    finished_trials: list[FrozenTrial],
    deadline: float,
) -> list[float] | None:
    """Returns the loss on each fold, up to the one after which the trial is pruned.

    The result is empty if training diverges, and None if `deadline` passes.
    """
    losses: list[float] = []
    model_time_budget = model.time_budget or math.inf
    for score_fold in splits.scorers:
        can_prune = losses and len(finished_trials) >= _TRIALS_BEFORE_PRUNING
        if can_prune and np.mean(losses) > _compute_median_loss(finished_trials, len(losses)):
            break
        remaining_seconds = deadline - time.perf_counter()
        if remaining_seconds <= 0:
            return None
        # Slightly past the deadline, so that a fit which this budget shortens is never scored.
        time_budget = min(model_time_budget, 1.1 * remaining_seconds)
        model.time_budget = time_budget if time_budget < math.inf else None
        try:
            scores = score_fold(model)
        except FloatingPointError:
            if not finished_trials:
                raise
            return []
        if time.perf_counter() > deadline:
            return None
        losses.append(_convert_to_loss(scores, metric))
    return losses


def _convert_to_loss(scores: Scores, metric: str) -> float:
    # With several targets, the names are "<metric> of <target>".
    target_scores = [pair for name, pair in scores.items() if name.split(" of ")[0] == metric]
    if not target_scores:
        raise ValueError(f"a fold has no {metric}, only {list(scores)}: choose another metric")
    if len(target_scores) > 1:  # relative to the baselines, because the targets' units differ
        return float(np.mean([score / (baseline or 1) for score, baseline in target_scores]))
    score, _ = target_scores[0]
    return -score if metric in _MAXIMIZED_METRICS else score


def _estimate_mean_loss(
    losses: list[float], fold_count: int, finished_trials: list[FrozenTrial]
) -> float:
    """Returns the objective value to report for a trial.

    Optuna's Gaussian process ignores pruned trials, and would sample similar parameters again. So a
    pruned trial is reported as complete, with the same distance from the median that it had when it
    was pruned. A diverged trial is reported with the worst value so far.
    """
    if not losses:
        return max(trial.values[0] for trial in finished_trials)
    mean_loss = float(np.mean(losses))
    if len(losses) == fold_count:
        return mean_loss
    complete_median = _compute_median_loss(finished_trials, fold_count)
    return mean_loss + (complete_median - _compute_median_loss(finished_trials, len(losses)))


def _summarize_trial(trial: FrozenTrial, fold_count: int, metric: str) -> dict[str, Any]:
    scored_fold_count = len(_get_losses(trial))
    if scored_fold_count == fold_count:
        state, score = "complete", trial.values[0] * (-1 if metric in _MAXIMIZED_METRICS else 1)
    else:
        state, score = "pruned" if scored_fold_count else "diverged", math.nan
    return {"score": score, "state": state, "folds": scored_fold_count, **trial.params}
