"""Size limits, which raise an error before an oversized input can exhaust memory."""

LIMITS = {
    "cells in memory": 2_000_000_000,
    "columns": 5_000,
    "categories in a column": 10_000_000,
    "classes": 2_000,
    "steps of horizon": 10_000,
    "steps in a season": 10_000,
    "time steps over all series": 200_000_000,
}


def check_limit(quantity: str, count: int, advice: str) -> None:
    """Raises ValueError, ending with `advice`, if `count` exceeds `LIMITS[quantity]`."""
    if count > LIMITS[quantity]:
        raise ValueError(
            f"{count:,} {quantity} is over the limit of {LIMITS[quantity]:,}: {advice}"
        )
