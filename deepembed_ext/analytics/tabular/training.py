"""Fits a table model: encodes its rows, trains its ensemble, and calibrates the outputs."""

import math
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pandas.util import hash_array

from ..._utils.types import Array
from ..core.checkpoints import open_fit_context
from ..core.ensemble import Ensemble, predict_in_blocks, split_into_chunks
from ..core.ensemble_training import TrainingPlan, train_ensemble
from ..core.scores import Scores
from ..core.training_config import TrainingConfig
from .batch_stream import MAX_VALIDATION_ROWS, BatchStream, DiskShards, Shards, TrainingRows
from .encoder import TableEncoder
from .row_keys import hash_rows, hash_to_unit_interval, mark_first_occurrences
from .table_rows import TableRows, TrainingTable
from .target_encoding import FOLD_COUNT, EncodingRows
from .targets import NumericTarget, Target

_DEFAULT_ENSEMBLE_SIZE = 5
_SMALL_TABLE_ROW_COUNT = 5_000
# By default a network trains on at most _MAX_TRAINING_ROWS rows in total, but on at least
# _MIN_PASS_COUNT and at most _MAX_PASS_COUNT passes over the data.
_MAX_TRAINING_ROWS = 2_000_000
_MIN_PASS_COUNT = 2
_MAX_PASS_COUNT = 150
# With fewer validation rows, an incremental fit keeps the previous quantile calibration.
_MIN_RECALIBRATION_ROWS = 200


class FitResult(NamedTuple):
    encoder: TableEncoder
    ensemble: Ensemble
    target: Target
    validation_scores: Scores


@dataclass
class TableTrainer:
    config: TrainingConfig
    table: TrainingTable
    target: Target
    previous_fit: FitResult | None

    def fit(self) -> FitResult:
        rows = self.table.sample
        if not rows.weights.any():
            raise ValueError("the product of sample_weight and class_weight must not be all zero")
        # Sorting by content makes the fit independent of the input row order.
        row_hashes = (
            hash_array(rows.identities ^ hash_rows(rows.weights[:, None])) ^ rows.split_keys
        )
        order = np.argsort(row_hashes, kind="stable")
        previous_ensemble = self.previous_fit.ensemble if self.previous_fit else None
        fingerprinted_arrays = [row_hashes[order]]
        if self.table.read_chunks and self.config.checkpoint_directory:
            # The sample omits rows, and a streamed row's identity may be only its position.
            fingerprinted_arrays += map(_hash_contents, self.table.read_chunks())
        if self.table.eval_rows:
            fingerprinted_arrays.append(np.sort(self.table.eval_rows.identities))
        with open_fit_context(
            self.config, fingerprinted_arrays, previous_ensemble
        ) as self._context:
            rng = np.random.default_rng(self._context.seed)
            rows = rows.select_rows(rng.permutation(order))
            self._encoder, self._fold_totals = self._fit_encoder(rows)
            self._mean_weight = rows.weights.mean()
            self._group_hashes = None
            if self.table.has_groups:
                self._group_hashes = np.unique(self._compute_split_hashes(rows))
            sample_rows = self._encode_rows(rows)

            with self._open_shards(sample_rows, rng) as shards:
                plan, stream = self._plan_training(shards, sample_rows)
                ensemble = train_ensemble(
                    self.config, plan, stream, self._context, previous_ensemble
                )
            target, scores = self._validate(ensemble, stream, plan.early_stopping_run_count)
            target = self._fit_offsets(target, ensemble, sample_rows)
            result = FitResult(self._encoder, ensemble, target, scores)
            if eval_rows := self.table.eval_rows:
                result = result._replace(validation_scores=score_rows(result, eval_rows))
            return result

    def _fit_encoder(self, rows: TableRows) -> tuple[TableEncoder, list[Array]]:
        encoding_rows = EncodingRows(
            self.target.compute_centered_targets(rows.targets),
            _assign_folds(rows.split_keys),
            mark_first_occurrences(rows.identities),
            self.table.keeps_rare_categories,
        )
        arguments = self.table.schema, rows.columns, encoding_rows
        if self.previous_fit:
            return self.previous_fit.encoder.extend(*arguments)
        return TableEncoder.fit(*arguments, self.config.uses_paper_architecture)

    def _compute_split_hashes(self, rows: TableRows) -> Array:
        hashes = hash_to_unit_interval(rows.split_keys ^ np.uint64(self._context.seed))
        if self._group_hashes is None:
            return hashes
        # Ranks are evenly spaced, so that even a few groups leave no validation set empty.
        return np.searchsorted(self._group_hashes, hashes) / len(self._group_hashes) % 1

    def _encode_rows(self, rows: TableRows) -> TrainingRows:
        folds = _assign_folds(rows.split_keys)
        cats, nums = self._encoder.transform(rows.columns, folds, self._fold_totals)
        weights = (rows.weights / self._mean_weight).astype(np.float32)
        return TrainingRows(cats, nums, rows.targets, weights, self._compute_split_hashes(rows))

    def _encode_eval_rows(self, rows: TableRows) -> TrainingRows:
        weights = (rows.weights / (rows.weights.mean() or 1)).astype(np.float32)
        cats, nums = self._encoder.transform(rows.columns)
        return TrainingRows(cats, nums, rows.targets, weights, self._compute_split_hashes(rows))

    @contextmanager
    def _open_shards(self, sample_rows: TrainingRows, rng: np.random.Generator) -> Iterator[Shards]:
        """Yields the training rows of this process. Streamed rows are written to disk."""
        rank, process_count = self._context.process_group.rank, self._context.process_group.size
        row_count = self.table.row_count
        if self.table.read_chunks:
            # The file has no name, so the system frees it however the process ends.
            with tempfile.TemporaryFile(prefix="deepembed") as file:
                chunks = (
                    self._encode_rows(rows.select_rows(slice(rank, None, process_count)))
                    for rows in self.table.read_chunks()
                )
                yield DiskShards(file, chunks, row_count // process_count, rng)
        elif 1 < process_count <= row_count:
            yield [sample_rows.select_rows(np.arange(rank, row_count, process_count))]
        else:
            yield [sample_rows]

    def _plan_training(
        self, shards: Shards, sample_rows: TrainingRows
    ) -> tuple[TrainingPlan, BatchStream]:
        config, row_count = self.config, self.table.row_count
        process_count = self._context.process_group.size
        local_row_count = math.ceil(row_count / process_count)
        is_small = row_count < _SMALL_TABLE_ROW_COUNT
        batch_size = int(np.clip(2 ** round(math.log2(1.4 * local_row_count**0.5)), 32, 1024))
        # An epoch is half a pass, clipped so that validation is neither too frequent nor too rare.
        steps_per_pass = local_row_count / batch_size
        steps_per_epoch = int(np.clip(steps_per_pass / 2, 16, max(128, steps_per_pass / 50)))
        rows_per_epoch = batch_size * steps_per_epoch
        if config.epochs:
            total_row_count, early_stopping_run_count = config.epochs * row_count, 0
        else:
            total_row_count = max(
                min(_MAX_PASS_COUNT * row_count, _MAX_TRAINING_ROWS), _MIN_PASS_COUNT * row_count
            )
            early_stopping_run_count = 3 if is_small else 1
        initial_bias = self.target.get_initial_outputs(sample_rows.targets)
        plan = TrainingPlan(
            network_config=self._encoder.create_network_config(config, len(initial_bias)),
            initial_bias=initial_bias,
            loss=self.target.make_loss(config.device),
            has_numeric_target=isinstance(self.target, NumericTarget),
            ensemble_size=config.ensemble_size or _DEFAULT_ENSEMBLE_SIZE,
            early_stopping_run_count=early_stopping_run_count,
            epoch_count=math.ceil(total_row_count / process_count / rows_per_epoch),
            early_stopping_factor=0.4,
            loss_tolerance=0.0,
            batch_size=batch_size,
            row_count=row_count,
        )
        eval_rows = self.table.eval_rows
        max_validation_fraction = 0 if eval_rows else MAX_VALIDATION_ROWS / len(sample_rows.targets)
        stream = BatchStream(
            encoder=self._encoder,
            shards=shards,
            sample=sample_rows,
            validation_fraction=min(0.2 if is_small else 0.1, max_validation_fraction),
            rows_per_epoch=rows_per_epoch,
            seed=self._context.seed,
            is_weighted=bool(self.table.read_chunks or (sample_rows.weights != 1).any()),
            output_count=len(initial_bias),
            eval_rows=self._encode_eval_rows(eval_rows) if eval_rows else None,
        )
        return plan, stream

    def _validate(
        self, ensemble: Ensemble, stream: BatchStream, early_stopping_run_count: int
    ) -> tuple[Target, Scores]:
        """Returns the target with calibrated quantiles, and the scores on the validation rows."""
        target, networks = self.target, ensemble.networks[:early_stopping_run_count]
        if stream.eval_rows:  # no network trained on them
            validation_sets = [rows := stream.get_validation_rows(0)]
            outputs = np.concatenate(list(_iterate_outputs(ensemble, rows.cats, rows.nums)))
        elif networks:
            validation_sets = [stream.get_validation_rows(index) for index in range(len(networks))]
            outputs = np.concatenate(
                [
                    predict_in_blocks(network, *inputs)
                    for network, rows in zip(networks, validation_sets, strict=True)
                    for inputs in split_into_chunks(rows.cats, rows.nums)
                ]
            )
        else:
            return target, {}
        if not len(outputs):
            return target, {}
        validation_rows = TrainingRows.concatenate(validation_sets)
        scores = target.compute_scores(target.decode_outputs(outputs), validation_rows.targets)
        can_calibrate = not self.previous_fit or len(outputs) >= _MIN_RECALIBRATION_ROWS
        if isinstance(target, NumericTarget) and can_calibrate:
            target = target.calibrate_quantiles(
                outputs, validation_rows.targets, validation_rows.weights
            )
        return target, scores

    def _fit_offsets(self, target: Target, ensemble: Ensemble, rows: TrainingRows) -> Target:
        """Returns the target with the offsets that make predictions unbiased on `rows`."""
        first_rows = slice(target.max_offset_rows)
        outputs = _iterate_outputs(ensemble, rows.cats[first_rows], rows.nums[first_rows])
        offset_changes = (
            target.compute_offsets(outputs, rows.targets, rows.weights) - target.offsets
        )
        # An incremental fit moves the offsets in proportion to its fraction of all training rows.
        total_row_count = target.row_count + self.table.row_count
        offsets = target.offsets + offset_changes * self.table.row_count / total_row_count
        return replace(target, offsets=offsets, row_count=total_row_count)


def score_rows(fit: FitResult, rows: TableRows) -> Scores:
    """Scores the ensemble of `fit` on `rows`, which it did not train on."""
    chunks = _iterate_outputs(fit.ensemble, *fit.encoder.transform(rows.columns))
    predictions = np.concatenate([fit.target.decode_outputs(outputs) for outputs in chunks])
    return fit.target.compute_scores(predictions, rows.targets)


def _iterate_outputs(ensemble: Ensemble, cats: Array, nums: Array) -> Iterator[Array]:
    return (ensemble.compute_mean_outputs(*inputs) for inputs in split_into_chunks(cats, nums))


def _hash_contents(rows: TableRows) -> Array:
    return np.array([zlib.crc32(array.tobytes()) for array in rows])


def _assign_folds(split_keys: Array) -> Array:
    """Returns the target-encoding fold of each row."""
    return (hash_to_unit_interval(~split_keys.astype(np.uint64)) * FOLD_COUNT).astype(np.intp)
