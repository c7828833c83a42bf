"""A process for measurements, so that a crash or a corrupted CUDA context ends only one of them."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from .measure import retain_freed_memory


def _initialize_process(retains_memory: bool) -> None:
    os.environ["DEEPEMBED_STRICT"] = "1"
    if retains_memory:
        retain_freed_memory()


class Worker:
    """Starts on the first call, and again on the first call after a failed one."""

    def __init__(self, retains_memory: bool) -> None:
        self._retains_memory = retains_memory
        self._executor: ProcessPoolExecutor | None = None

    def call[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        if self._executor is None:
            context = multiprocessing.get_context("spawn")
            self._executor = ProcessPoolExecutor(
                1, context, _initialize_process, (self._retains_memory,)
            )
        try:
            return self._executor.submit(function, *arguments).result()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None
