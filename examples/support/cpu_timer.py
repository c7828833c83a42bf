"""CPU time measurement for the studies."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class CpuTimer:
    """Accumulates CPU seconds by name. Unlike wall time, this excludes other processes' load."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str, weight: float = 1) -> Iterator[None]:
        """Adds the block's CPU time, times `weight`, to `seconds[name]`."""
        start_time = time.process_time()
        yield
        self.seconds[name] += weight * (time.process_time() - start_time)
