"""The loss functions of `fit`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import dispatch
from ..ops.loss import LossOutput, LossType, compute_loss_grad

LossFunction = Callable[[Tensor, Tensor], Tensor]


def _reshape_target(prediction: Tensor, target: Tensor) -> Tensor:
    """Returns `target` in the shape of `prediction`: [n] and [n, 1] would broadcast to [n, n]."""
    if target.shape != prediction.shape:
        if target.squeeze().shape != prediction.squeeze().shape:
            raise ValueError(
                f"the network's output has shape {list(prediction.shape)}, "
                f"but the target has {list(target.shape)}"
            )
        target = target.reshape(prediction.shape)
    return target


def _compute_elementwise_loss(
    function: Callable[..., Tensor], prediction: Tensor, target: Tensor, reduction: str
) -> Tensor:
    target = dispatch.cast(_reshape_target(prediction, target), prediction.dtype)
    return function(prediction, target, reduction=reduction)


def _is_binary(logits: Tensor) -> bool:
    return logits.dim() == 1 or logits.shape[1] == 1


def _compute_cross_entropy(logits: Tensor, target: Tensor, reduction: str) -> Tensor:
    if _is_binary(logits):
        return _compute_elementwise_loss(
            F.binary_cross_entropy_with_logits, logits, target, reduction
        )
    if target.shape != logits.shape:
        target = target.long().reshape(len(logits), *logits.shape[2:])
    return F.cross_entropy(logits, target, reduction=reduction)


def _reshape_for_levels(
    levels: Tensor, prediction: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    target = target.reshape(len(target), -1, 1)
    if prediction.numel() != target.numel() * len(levels):
        raise ValueError(
            f"{len(levels)} quantiles of {target.shape[1]} targets need "
            f"{len(levels) * target.shape[1]} outputs, not {prediction[0].numel()}"
        )
    return prediction.reshape(len(target), -1, len(levels)), target


def compute_pinball_loss(
    levels: Tensor, prediction: Tensor, target: Tensor, reduction: str
) -> Tensor:
    prediction, target = _reshape_for_levels(levels, prediction, target)
    error = target - prediction
    losses = error * (levels - (error < 0).to(levels.dtype))
    return losses.mean() if reduction == "mean" else losses


def _compute_custom_loss(
    function: LossFunction, prediction: Tensor, target: Tensor, reduction: str
) -> Tensor:
    if target.dim() == 1 and prediction.shape[1:] == (1,):
        target = target[:, None]
    losses = function(prediction, target)
    if reduction == "none" and losses.shape[:1] != prediction.shape[:1]:
        raise ValueError("with weights, a custom loss must return a value for each row")
    return losses.mean() if reduction == "mean" else losses


_NAMED_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": partial(_compute_elementwise_loss, F.mse_loss),
    "mae": partial(_compute_elementwise_loss, F.l1_loss),
    "huber": partial(_compute_elementwise_loss, F.huber_loss),
    "cross_entropy": _compute_cross_entropy,
}
_ELEMENTWISE_TYPES = {
    "mse": LossType.SQUARED_ERROR,
    "mae": LossType.ABSOLUTE_ERROR,
    "huber": LossType.HUBER,
    "cross_entropy": LossType.BINARY_CROSS_ENTROPY,
}


class Loss:
    """The mean loss of a batch, weighted if there are weights."""

    def __init__(
        self,
        loss: str | LossFunction,
        quantiles: Sequence[float] | None,
        device: torch.device,
    ) -> None:
        if (loss == "quantile") != (quantiles is not None):
            raise ValueError(
                "quantiles=[...] is required if loss='quantile', and invalid otherwise"
            )
        self.is_static = isinstance(loss, str)
        self._name = loss if isinstance(loss, str) else None
        self._levels: Tensor | None = None
        self.needs_classes = loss == "cross_entropy"  # until `configure_classes` is called
        self._class_count, self._has_classes_last, self._has_probabilities = 0, False, False
        self._function: Callable[..., Tensor]
        if quantiles is not None:
            if len(quantiles) == 0 or not all(0 < level < 1 for level in quantiles):
                raise ValueError(f"quantiles must lie between 0 and 1, but are {quantiles}")
            self._levels = torch.tensor(quantiles, dtype=torch.float32, device=device)
            self._function = partial(compute_pinball_loss, self._levels)
        elif callable(loss):
            self._function = partial(_compute_custom_loss, loss)
        elif loss in _NAMED_LOSSES:
            self._function = _NAMED_LOSSES[loss]
        else:
            raise ValueError(
                f"loss must be a function or one of {[*_NAMED_LOSSES, 'quantile']}: {loss!r}"
            )

    def configure_classes(self, logits: Tensor, target: Tensor) -> None:
        """For cross-entropy, finds the class axis from the logits and the target of a few rows."""
        if self._name != "cross_entropy":
            return
        self._has_classes_last = _has_classes_last(logits, target)
        logits, target = self._move_class_axis(logits, target)
        self._class_count = 1 if _is_binary(logits) else logits.shape[1]
        self._has_probabilities = self._class_count == 1 or target.shape == logits.shape
        self.needs_classes = False
        if not self._has_probabilities and target.numel() * self._class_count != logits.numel():
            raise ValueError(
                f"each row's output has shape {list(logits.shape[1:])}, so its target must be "
                f"probabilities of that shape or labels without the class axis, but has shape "
                f"{list(target.shape[1:])}"
            )

    def check_labels(self, target: Tensor) -> None:
        """Cross-entropy would silently truncate 1.5, skip -100, or accept a binary label of 2."""
        class_count = self._class_count
        if self._has_probabilities:
            if bool(((target < 0) | (target > 1)).any()):
                raise ValueError("cross-entropy with a target per output needs targets from 0 to 1")
        elif class_count and bool(
            ((target < 0) | (target >= class_count) | (target != target.long())).any()
        ):
            raise ValueError(
                f"cross-entropy over {class_count} outputs needs labels 0 to {class_count - 1}"
            )

    def _move_class_axis(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Moves a last class axis to index 1, where torch and the kernel expect it."""
        if not self._has_classes_last:
            return prediction, target
        if target.shape == prediction.shape:
            target = target.movedim(-1, 1).contiguous()
        return prediction.movedim(-1, 1).contiguous(), target

    def __call__(self, prediction: Tensor, target: Tensor, weights: Tensor | None) -> Tensor:
        prediction, target = self._move_class_axis(prediction, target)
        if weights is None:
            return self._function(prediction, target, "mean")
        losses = self._function(prediction, target, "none")
        return (losses.reshape(len(weights), -1) * weights[:, None]).mean()

    def start_backward(
        self, prediction: Tensor, target: Tensor, weights: Tensor | None, output: LossOutput
    ) -> tuple[Tensor, Tensor | None]:
        """On a GPU, writes the loss to `output`, and returns the arguments for `backward`."""
        if self._name is None or prediction.dtype != torch.float32 or not prediction.numel():
            loss = self(prediction, target, weights)
            output.losses.index_copy_(0, output.step_index, loss.detach().float().view(1))
            return loss, None
        prediction, target = self._move_class_axis(prediction, target)
        operands = self._reshape_for_kernel(self._name, prediction.detach(), target)
        grad = compute_loss_grad(*operands, weights, self._levels, output)
        return prediction, grad.view(prediction.shape)

    def _reshape_for_kernel(
        self, name: str, prediction: Tensor, target: Tensor
    ) -> tuple[LossType, Tensor, Tensor]:
        if self._levels is not None:
            return LossType.QUANTILE, *_reshape_for_levels(self._levels, prediction, target)
        if name == "cross_entropy" and not _is_binary(prediction):
            logits = prediction.reshape(*prediction.shape[:2], -1)
            if target.shape == prediction.shape:
                return LossType.SOFT_CROSS_ENTROPY, logits, target.reshape(logits.shape)
            return LossType.CROSS_ENTROPY, logits, target.reshape(len(logits), 1, logits.shape[2])
        shape = len(target), -1, 1
        target = _reshape_target(prediction, target)
        return _ELEMENTWISE_TYPES[name], prediction.reshape(shape), target.reshape(shape)


def _has_classes_last(logits: Tensor, target: Tensor) -> bool:
    """Whether `logits` is [row, step, ..., class], rather than torch's [row, class, step, ...]."""
    if logits.dim() < 3:
        return False
    if target.shape != logits.shape:
        return target.shape in (logits.shape[:-1], (*logits.shape[:-1], 1))
    if 1 in (logits.shape[1], logits.shape[-1]):  # a binary target for each step
        return logits.shape[-1] == 1
    return bool(((target.sum(-1) - 1).abs() < 1e-2).all())
