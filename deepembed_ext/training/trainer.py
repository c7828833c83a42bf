"""The training loop. It is a generator, so several networks' steps can share one CUDA graph."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from .._utils.atomic_write import check_writable
from .._utils.types import StrPath
from .._utils.validation import check_count
from .averaging import get_float_state
from .checkpoint_identity import DataIdentity, ValidationData
from .cuda_graph import Branch, GraphCache
from .data import (
    ArraySource,
    BatchLoader,
    Inputs,
    LabeledData,
    Stream,
    StreamChunks,
    TensorDataset,
    compute_batch_sizes,
    get_underlying_tensor,
)
from .device_step import DeviceStep
from .distributed import ProcessGroup
from .eval_mode import inference_context, set_eval_mode
from .evaluation import compute_mean_loss
from .fingerprint import describe_function, describe_network
from .loader_batches import BatchKeys, LoaderBatches
from .losses import Loss, LossFunction
from .optimizers import (
    CapturableAdamW,
    Optimizer,
    OptimizerFactory,
    Schedule,
    create_default_optimizers,
    get_schedule,
)
from .state import History, TrainingState
from .step import Step, should_replay

# Yields once per step: the work that the caller must run, or None if the step has run already.
StepIterator = Iterator[Branch | None]


@dataclass(kw_only=True)
class FitArguments:
    """The arguments of `fit`, which documents them."""

    net: nn.Module
    inputs: Inputs | Stream | DataLoader[Any]
    target: ArraySource | str | None = None
    loss: str | LossFunction
    quantiles: Sequence[float] | None = None
    weights: ArraySource | str | None = None
    epochs: int
    batch_size: int
    lr: float | None
    weight_decay: float | None
    optimizer: torch.optim.Optimizer | OptimizerFactory | None = None
    schedule: str | Schedule
    validation: LabeledData | DataLoader[Any] | None
    patience: int | None = None
    stop: Callable[[History], bool] | None
    max_seconds: float | None
    average: float
    checkpoint: StrPath | None
    distributed: bool
    shuffle: bool
    device: torch.device | str | None
    replay: bool | None
    progress: bool | None
    verifies_data: bool = True  # False if the caller has checked the data of `checkpoint`

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        if self.patience is not None:
            check_count("patience", self.patience)
            if self.validation is None:
                raise ValueError("patience needs validation data")
        if not isinstance(self.validation, DataLoader | None) and not (
            isinstance(self.validation, tuple | list) and len(self.validation) in (2, 3)
        ):
            raise ValueError(
                "validation must be (inputs, target), (inputs, target, weights) or a DataLoader"
            )
        has_arrays = not all(isinstance(value, str | None) for value in (self.target, self.weights))
        has_keys = any(isinstance(value, str) for value in (self.target, self.weights))
        if has_arrays and isinstance(self.inputs, Stream | DataLoader):
            raise ValueError(
                "target and weights must not be arrays: "
                "a Stream's chunks or a DataLoader's batches contain them"
            )
        if has_keys and not isinstance(self.inputs, DataLoader):
            raise ValueError("target and weights may be keys only if inputs is a DataLoader")
        if not 0 <= self.average <= 1:
            raise ValueError(f"average must be from 0 to 1, but is {self.average}")
        if self.max_seconds is not None and not self.max_seconds >= 0:
            raise ValueError(f"max_seconds must not be negative, but is {self.max_seconds}")
        if self.checkpoint is not None:
            check_writable(self.checkpoint)


class Trainer:
    """One network's fit. Construction draws its seed and resumes its checkpoint."""

    def __init__(self, args: FitArguments) -> None:
        self._args, self.net = args, args.net
        net = args.net
        if args.device is not None:
            net.to(args.device)
        self.device = device = TensorDataset(net, torch.empty(0)).device
        self._loss = Loss(args.loss, args.quantiles, device)
        self._group = group = ProcessGroup(args.distributed, device)
        self._loader, epoch_size = _create_loader(args, self._loss)
        loader = self._loader
        self._has_fixed_batches = isinstance(args.inputs, DataLoader)
        self._validation: ValidationData | None = None
        if isinstance(args.validation, DataLoader):
            self._validation = LoaderBatches(net, args.validation, _get_keys(args), self._loss)
        elif args.validation is not None:
            self._validation = TensorDataset(net, *args.validation)
            self._validation.normalize_weights()
            self._check_targets(self._validation)
        optimizers = _create_optimizers(net, args.optimizer, args.lr, args.weight_decay)
        group.broadcast(get_float_state(net))
        self._state = state = TrainingState(net, optimizers, args.average)
        if args.checkpoint is not None:
            self._checkpoint_settings = {
                "rows": epoch_size,
                **_describe_settings(args, optimizers),
            }
            if args.verifies_data:
                state.data_identity = DataIdentity(loader, self._validation, group)
            if isinstance(loader.chunk_source, LoaderBatches):
                state.loader_generators = loader.chunk_source.get_generators()
            if group.path_exists(Path(args.checkpoint)):
                state.resume(Path(args.checkpoint), self._checkpoint_settings, device)
        self.history = state.history
        self._step = create_step(
            net,
            loader,
            self._loss,
            optimizers,
            args.replay,
            group,
            args.max_seconds,
            state.dropout_seed,
        )
        state.dropout_seed = self._step.dropout_seed
        self._progress = _ScheduleProgress(
            get_schedule(args.schedule),
            args.epochs * epoch_size if epoch_size else math.inf,
            args.max_seconds,
            state,
            group,
            counts_batches=self._has_fixed_batches,
            completed=len(self.history.train_loss) * (epoch_size or 0),
        )

    @contextmanager
    def open_steps(self) -> Iterator[StepIterator]:
        """On exit, for any reason, leaves the network in eval mode with its best state."""
        is_shown, state = self._args.progress, self._state
        progress_bar = tqdm(
            total=self._progress.total,
            initial=self._progress.completed,
            disable=self._group.rank > 0 or (None if is_shown is None else not is_shown),
            unit="batch" if self._has_fixed_batches else "row",
            unit_scale=True,
        )
        try:
            with progress_bar, closing(self._run_epochs(progress_bar)) as steps:
                yield steps
        except KeyboardInterrupt:
            if self.history.best_epoch is None:
                state.update_best_state()
            raise
        finally:
            self._step.close()
            self.net.load_state_dict(state.best_state)
            self.net.eval()

    def _run_epochs(self, progress_bar: "tqdm[NoReturn]") -> Generator[Branch | None, None, None]:
        args, state, history = self._args, self._state, self.history
        self.net.train()
        modules = list(self.net.modules())
        while not state.is_finished:
            epoch = len(history.train_loss)
            # `stop` may have changed a mode. Checking is cheaper than calling train() again.
            if not all(module.training for module in modules):
                self.net.train()
            mean_loss = yield from self._run_epoch(epoch, progress_bar)
            history.train_loss.append(
                _check_loss(mean_loss, "training", epoch, self._loader.dataset)
            )
            # No loss is computed after the last update, so it cannot reveal a divergence there.
            if not _has_finite_weights(self.net, self.device):
                raise FloatingPointError(f"the weights became NaN or infinite in epoch {epoch}")
            progress_bar.set_postfix(self._score_epoch(epoch), refresh=False)
            epochs_since_best = 0 if history.best_epoch is None else epoch - history.best_epoch
            state.is_finished = epoch + 1 == args.epochs or epochs_since_best == args.patience
            state.is_finished |= self._progress.is_timed_out
            state.is_finished |= args.stop is not None and args.stop(history)
            if state.data_identity is not None:
                state.data_identity.get_record()  # a collective operation on the first call
            if args.checkpoint is not None and self._group.rank == 0:
                self._step.restore_rates()
                state.save(Path(args.checkpoint), self._checkpoint_settings, self.device)
        history.seconds = state.seconds

    def _run_epoch(
        self, epoch: int, progress_bar: "tqdm[NoReturn]"
    ) -> Generator[Branch | None, None, float]:
        """Returns the mean loss. Stops early at a non-finite loss or at the time limit."""
        step, progress, average = self._step, self._progress, self._state.average
        losses, chunks = self.history.step_loss, self._load_chunks(epoch)
        loss_sum, row_count = 0.0, 0
        pending_sizes: list[int] = []
        while math.isfinite(loss_sum) and not progress.is_timed_out:
            # Reading a loss waits for the GPU, so losses are read in groups.
            unread_sizes: list[int] = []
            while len(unread_sizes) < step.steps_per_read and not progress.is_timed_out:
                if not (pending_sizes := pending_sizes or next(chunks, [])):
                    break
                sizes = pending_sizes[: step.steps_per_read - len(unread_sizes)]
                del pending_sizes[: len(sizes)]
                step_index = len(losses) + len(unread_sizes)
                branches = step.run_batches(step_index, sizes, progress.iterate_factors(sizes))
                for branch, size in zip(branches, sizes, strict=False):
                    yield branch
                    unread_sizes.append(size)
                    average.update(len(losses) + len(unread_sizes), is_epoch_end=False)
            if not unread_sizes:
                break
            losses += (new_losses := step.read_losses())
            loss_sum += sum(
                loss * size for loss, size in zip(new_losses, unread_sizes, strict=True)
            )
            row_count += sum(unread_sizes)
            progress_bar.update(len(unread_sizes) if self._has_fixed_batches else sum(unread_sizes))
        if row_count == 0:
            raise ValueError(
                f"the {type(self._args.inputs).__name__} yielded no rows in epoch {epoch}"
            )
        average.update(len(losses), is_epoch_end=True)
        return loss_sum / row_count

    def _load_chunks(self, epoch: int) -> Iterator[list[int]]:
        """Loads each chunk into the step, and yields the sizes of its batches."""
        chunks = self._loader.iterate_chunks(epoch, moves_to_device=not self._step.uploads_chunks)
        for dataset in self._observe_chunks("training", chunks):
            self._check_targets(dataset)
            if len(set(row_counts := self._group.gather(len(dataset)))) > 1:
                raise ValueError(
                    f"all processes must have the same row count, but have {row_counts}"
                )
            if self._has_fixed_batches:
                sizes, order = [len(dataset)], None
            else:
                sizes = compute_batch_sizes(len(dataset), self._args.batch_size)
                order = torch.randperm(len(dataset)) if self._args.shuffle else None
            self._step.load_chunk(dataset, order, sizes)
            yield sizes

    def _observe_chunks(
        self, role: str, chunks: Iterator[TensorDataset]
    ) -> Iterator[TensorDataset]:
        identity = self._state.data_identity
        return chunks if identity is None else identity.observe_chunks(role, chunks)

    def _iterate_validation_data(self, validation: ValidationData) -> Iterator[TensorDataset]:
        if isinstance(validation, TensorDataset):
            yield validation
            return
        for dataset in self._observe_chunks("validation", iter(validation)):
            self._check_targets(dataset)
            yield dataset

    def _check_targets(self, dataset: TensorDataset) -> None:
        *inputs, target, _ = dataset.sources.values()
        if target is None or len(dataset) == 0:
            raise ValueError("training and validation each need a target with at least one row")
        if self._loss.needs_classes:
            inputs = [input if input is None else input[:2].to(self.device) for input in inputs]
            with set_eval_mode(self.net), inference_context(self.device):
                logits = dataset.layout.call_network(self.net, inputs)
            self._loss.configure_classes(logits, target[:2])
        self._loss.check_labels(get_underlying_tensor(target))

    def _score_epoch(self, epoch: int) -> dict[str, float]:
        """Validates the epoch that has just ended, and saves its state if it is the best."""
        history, group, validation = self.history, self._group, self._validation
        scores = {"loss": history.train_loss[-1]}
        with self._state.average.apply_temporarily():
            if group.size > 1:  # each process has BatchNorm statistics of its shard only
                group.average(
                    [buffer for buffer in self.net.buffers() if buffer.is_floating_point()]
                )
            if validation is not None:
                datasets = self._iterate_validation_data(validation)
                score = compute_mean_loss(self.net, datasets, self._loss)
                score = sum(group.gather(score)) / group.size
                best_score = min(history.validation_loss, default=math.inf)
                if _check_loss(score, "validation", epoch, validation) < best_score:
                    history.best_epoch = epoch
                history.validation_loss.append(score)
                scores["validation"] = score
            if history.best_epoch in (None, epoch):
                self._state.update_best_state()
        return scores


def run_trainers(trainers: Sequence[Trainer]) -> None:
    """Runs fits on one device to completion. On a GPU, their steps run in parallel."""
    with ExitStack() as stack:
        iterators = [stack.enter_context(trainer.open_steps()) for trainer in trainers]
        stack.enter_context(torch.enable_grad())
        for _ in stack.enter_context(closing(run_steps(iterators, trainers[0].device))):
            pass


def run_steps(iterators: list[StepIterator], device: torch.device) -> Generator[None, None, None]:
    """Takes one step of each iterator that has not ended, as one graph, and yields."""
    with closing(GraphCache(device)) as graphs:
        for steps in zip_longest(*iterators):
            if branches := [branch for branch in steps if branch]:
                graphs.run_branches(branches)
            yield


def _get_keys(args: FitArguments) -> BatchKeys:
    return BatchKeys(
        *(key if isinstance(key, str) else None for key in (args.target, args.weights))
    )


def _create_loader(args: FitArguments, loss: Loss) -> tuple[BatchLoader, int | None]:
    """Also returns the size of an epoch: in rows, or in batches for a DataLoader, if known."""
    net, inputs = args.net, args.inputs
    if isinstance(inputs, Stream):
        return BatchLoader(net, chunk_source=StreamChunks(net, inputs)), inputs.rows
    if isinstance(inputs, DataLoader):
        batches = LoaderBatches(net, inputs, _get_keys(args), loss)
        batch_count = batches.count_batches(may_iterate=args.schedule != "constant")
        return BatchLoader(net, chunk_source=batches), batch_count
    loader = BatchLoader(net, inputs, args.target, args.weights)
    return loader, len(loader.dataset)


def _describe_settings(args: FitArguments, optimizers: list[Optimizer]) -> dict[str, object]:
    """Returns the settings that a checkpoint must share with the fit that resumes it."""
    param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    options = [{key: group[key] for key in group if key != "params"} for group in param_groups]
    names = ("epochs", "batch_size", "average", "shuffle", "patience", "lr", "weight_decay")
    return {
        "shapes": [list(parameter.shape) for parameter in args.net.parameters()],
        "layers": describe_network(args.net),
        "optimizer": repr([[type(optimizer).__name__ for optimizer in optimizers], options]),
        "loss": describe_function(args.loss),
        "quantiles": None if args.quantiles is None else list(map(float, args.quantiles)),
        "schedule": describe_function(args.schedule),
        "keys": list(_get_keys(args)),
        **{name: str(getattr(args, name)) for name in names},
    }


def create_step(
    net: nn.Module,
    loader: BatchLoader,
    loss: Loss,
    optimizers: list[Optimizer],
    replay: bool | None = None,
    group: ProcessGroup | None = None,
    max_seconds: float | None = None,
    dropout_seed: Tensor | None = None,
) -> Step | DeviceStep:
    replay = should_replay(net, loss, loader.dataset.device, replay)
    optimizer, *other_optimizers = optimizers
    is_distributed = group is not None and group.size > 1
    if isinstance(optimizer, CapturableAdamW) and not (other_optimizers or is_distributed):
        return DeviceStep(net, loader, loss, optimizer, replay, max_seconds, dropout_seed)
    return Step(net, loader, loss, optimizers, replay, group)


@dataclass
class _ScheduleProgress:
    """The completed fraction of the fit: the larger of its fractions of data and of time."""

    schedule: Schedule
    total: float  # infinite if unknown
    max_seconds: float | None
    state: TrainingState
    group: ProcessGroup
    counts_batches: bool  # the unit of `total` and `completed` is otherwise the row
    completed: int
    is_timed_out: bool = False

    def iterate_factors(self, sizes: list[int]) -> Iterator[float]:
        """Yields each batch's factor on the learning rate, until `max_seconds` is reached."""
        for size in sizes:
            progress = self.completed / self.total
            self.completed += 1 if self.counts_batches else size
            if self.max_seconds is not None:
                seconds = max(self.group.gather(self.state.seconds))
                self.is_timed_out = seconds >= self.max_seconds
                progress = max(progress, seconds / max(self.max_seconds, seconds))
            yield self.schedule(min(progress, 1.0))
            if self.is_timed_out:
                return


def _create_optimizers(
    net: nn.Module,
    optimizer: torch.optim.Optimizer | OptimizerFactory | None,
    lr: float | None,
    weight_decay: float | None,
) -> list[Optimizer]:
    options = {
        name: value
        for name, value in {"lr": lr, "weight_decay": weight_decay}.items()
        if value is not None
    }
    if not all(value >= 0 for value in options.values()):
        raise ValueError(f"lr and weight_decay must not be negative: {options}")
    if optimizer is None:
        return create_default_optimizers(net, **{"lr": 1e-3, "weight_decay": 0.0, **options})
    if callable(optimizer):
        return [optimizer(net.parameters(), **options)]
    if options:
        raise ValueError(f"set {' and '.join(options)} on the optimizer that you pass")
    return [optimizer]


def _has_finite_weights(net: nn.Module, device: torch.device) -> bool:
    weights = [p.detach() for p in net.parameters() if p.requires_grad and p.numel()]
    if device.type == "cuda":  # a few launches and one synchronization for all of them
        weights = [nn.utils.get_total_norm(weights, math.inf)]
    return all(weight.isfinite().all() for weight in weights)


def _check_loss(loss: float, loss_name: str, epoch: int, data: ValidationData) -> float:
    if math.isfinite(loss):
        return loss
    names = " and ".join(data.find_non_finite_sources() if isinstance(data, TensorDataset) else ())
    cause = f"NaN or infinity is in {names}" if names else "scale the data or lower lr"
    raise FloatingPointError(f"the {loss_name} loss became {loss} in epoch {epoch}: {cause}")
