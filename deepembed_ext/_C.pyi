import numpy as np
from numpy.typing import ArrayLike, NDArray

compiler: str
built_with_torch: str

def supported_isas() -> list[str]: ...
def active_isa() -> str: ...
def select_isa(name: str) -> None: ...
def run_multiply_adds(iteration_count: int, /) -> float: ...
def smooth_series(
    values: ArrayLike,
    bounds: ArrayLike,
    seasons: tuple[int, int],
    outlier_threshold: float,
    replaces_only_extremes: bool,
    max_drift_fraction: float,
    bridges_gaps: bool,
    min_counter_increases: float,
    /,
) -> NDArray[np.void]: ...

class Predictor:
    def __init__(self, network: object, /) -> None: ...
    def __call__(
        self,
        cats: ArrayLike | None,
        nums: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
    ) -> NDArray[np.float32]: ...
