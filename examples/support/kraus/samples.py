"""The inputs that all of Kraus et al.'s models share: category codes and standardized numbers."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

import deepembed_ext as de
from examples.support.data import SeriesTask, TableTask

WINDOW = 14  # days


@dataclass
class Samples:
    """Inputs `cats` and `nums`, shape [rows, columns], and `target`, shape [rows].

    `train`, `validation` and `test` are row indices. If `window` > 0, a sample is that many
    consecutive rows, and numeric column 0 holds the previous row's target.
    """

    cats: np.ndarray
    nums: np.ndarray
    target: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    window: int = 0

    @property
    def is_binary(self) -> bool:
        return not self.window

    @property
    def cardinalities(self) -> list[int]:
        return (self.cats.max(0) + 1).tolist()

    def subsample(self, max_rows: int) -> "Samples":
        """Keeps at most `max_rows` random training rows, and the same fraction for validation."""
        fraction, rng = min(1, max_rows / len(self.train)), np.random.default_rng(0)
        train, validation = (
            np.sort(rng.permutation(indices)[: max(1, round(fraction * len(indices)))])
            for indices in (self.train, self.validation)
        )
        return replace(self, train=train, validation=validation)

    def get_flat_inputs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns cats and nums for `rows`, with the window's lagged targets added to nums."""
        lags = self.nums[rows[:, None] - np.arange(1, self.window), 0]
        return self.cats[rows], np.hstack([self.nums[rows], lags])

    def get_one_hot_inputs(self, rows: np.ndarray) -> sparse.csr_matrix:
        """Returns the flat inputs for `rows` as one sparse matrix, with cats one-hot encoded."""
        cats, nums = self.get_flat_inputs(rows)
        identities = (
            sparse.identity(cardinality, np.float32, "csr") for cardinality in self.cardinalities
        )
        blocks = [identity[codes] for identity, codes in zip(identities, cats.T, strict=True)]
        return sparse.hstack([*blocks, sparse.csr_matrix(nums)], "csr")

    def get_sequence_inputs(self, rows: np.ndarray) -> tuple[de.Windows, ...]:
        """Returns cats and nums as windows that end at `rows`."""
        starts = rows - self.window + 1
        return tuple(de.Windows(columns, self.window, starts) for columns in (self.cats, self.nums))


def _encode_categories(columns: pd.DataFrame) -> np.ndarray:
    return np.stack([pd.factorize(columns[name], use_na_sentinel=False)[0] for name in columns], 1)


def _standardize(columns: pd.DataFrame, is_train: np.ndarray) -> np.ndarray:
    std = columns[is_train].std().replace(0, 1)
    return ((columns - columns[is_train].mean()) / std).fillna(0).to_numpy(np.float32, copy=True)


def build_table_samples(train: TableTask, test: TableTask) -> Samples:
    """Encodes `train` and `test`. A random tenth of `train` becomes the validation set."""
    features = pd.concat([train.features, test.features], ignore_index=True)
    target = np.concatenate([train.target, test.target], dtype=np.float32)
    train_rows, test_rows = np.split(np.arange(len(target)), [len(train.target)])
    is_validation = np.random.default_rng(0).random(len(train_rows)) < 0.1
    nums = _standardize(features.drop(columns=train.categorical), features.index < len(train_rows))
    cats = _encode_categories(features[train.categorical])
    return Samples(
        cats, nums, target, train_rows[~is_validation], train_rows[is_validation], test_rows
    )


class SeriesSamples:
    """One sample per row of a forecasting task, from data known at the start of that day.

    A window's steps are the same time on successive days. The target is divided by its series'
    mean, so that large and small stores share one scale. The latest tenth of the training rows is
    the validation set.
    """

    def __init__(self, task: SeriesTask) -> None:
        table = task.table.reset_index(drop=True)
        time, values = table[task.time], table[task.target]
        series = table[task.id] if task.id else pd.Series(0, table.index)
        is_test = (time >= task.start).to_numpy()
        level = values.mask(is_test).groupby(series).transform("mean")
        std = (values / level)[~is_test].std()
        self.scaled = ((values / level - 1) / std).to_numpy(np.float32, copy=True)
        self.series, self.is_test = series.to_numpy(), is_test
        self._level, self._std = level.to_numpy()[is_test], std

        days, scaled = time.dt.normalize(), pd.Series(self.scaled)
        time_of_day_keys = [series, time.dt.hour]
        static_numeric = table[task.static].select_dtypes("number")
        names = [name for name in (task.id, *task.static, *task.future) if name]
        cats = table[names].drop(columns=list(static_numeric)).assign(weekday=time.dt.day_of_week)
        angle = 2 * np.pi * time.dt.day_of_year / 365.25
        nums = {
            "previous": scaled.groupby(time_of_day_keys).shift(),
            "days since previous": np.log(days.groupby(time_of_day_keys).diff().dt.days),
            "day": time.dt.day,
            "sine": np.sin(angle),
            "cosine": np.cos(angle),
            **np.log1p(static_numeric),
        }
        if days[~is_test].nunique() < 365:  # the test period's season is unseen
            del nums["sine"], nums["cosine"]
        if task.horizon > 1:
            cats["hour"] = time.dt.hour
            for statistic in ("mean", "last"):
                daily = scaled.groupby([series, days]).transform(statistic)
                nums[f"yesterday's {statistic}"] = daily.groupby(time_of_day_keys).shift()

        order = np.lexsort([time, *reversed(time_of_day_keys)])
        sorted_index = order.argsort()
        has_full_window = time.groupby(time_of_day_keys).cumcount().to_numpy() >= WINDOW
        if not has_full_window[is_test].all():
            raise SystemExit(f"each series needs {WINDOW} days before {task.start:%Y-%m-%d}")
        is_train = (time <= time[~is_test].quantile(0.9)).to_numpy()
        self.samples = Samples(
            _encode_categories(cats)[order],
            _standardize(pd.DataFrame(nums), ~is_test)[order],
            self.scaled[order],
            sorted_index[has_full_window & is_train],
            sorted_index[has_full_window & ~is_train & ~is_test],
            sorted_index[is_test],
            WINDOW,
        )

    def unscale(self, outputs: np.ndarray) -> np.ndarray:
        """Converts `outputs` for the test rows to the target's units, clipped at 0."""
        return np.maximum(0, (outputs * self._std + 1) * self._level)
