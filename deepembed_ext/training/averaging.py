"""A moving average of a network's parameters and buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from .._utils.torch_internals import foreach_copy_, foreach_lerp_, foreach_mul

# An update reads every weight, and consecutive steps differ too little to justify that.
_STEPS_PER_UPDATE = 4


def get_float_state(net: nn.Module) -> list[Tensor]:
    """Returns the floating-point parameters and buffers, sharing the network's memory."""
    tensors = (*net.parameters(), *net.buffers())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]


class MovingAverage:
    """Averages over about the latest `fraction` of the steps so far. 0 disables it."""

    def __init__(self, net: nn.Module, fraction: float) -> None:
        self._fraction = fraction
        self._network_tensors = get_float_state(net) if fraction else []
        self.tensors = [tensor.clone() for tensor in self._network_tensors]

    def update(self, step_count: int, is_epoch_end: bool) -> None:
        """Call after every step, and again with `is_epoch_end` after an epoch's last step."""
        # The end of an epoch needs an update only if its last step did not have one.
        if self._network_tensors and is_epoch_end != (step_count % _STEPS_PER_UPDATE == 0):
            steps_since_update = (step_count - 1) % _STEPS_PER_UPDATE + 1
            weight = min(1, steps_since_update / (self._fraction * step_count))
            foreach_lerp_(self.tensors, self._network_tensors, weight)

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        """Loads the average into the network, and restores the network's state on exit."""
        # Multiplying by 1 clones them all in one launch.
        original_tensors = (
            list(foreach_mul(self._network_tensors, 1)) if self._network_tensors else []
        )
        self._load(self.tensors)
        try:
            yield
        finally:
            self._load(original_tensors)

    def _load(self, tensors: list[Tensor]) -> None:
        if self._network_tensors:
            foreach_copy_(self._network_tensors, tensors)
