"""Trains the embedding of unknown categories, by randomly replacing known codes with UNKNOWN."""

import numpy as np

from ..._utils.types import Array
from .vocabulary import UNKNOWN

_HALF_RATE_COUNT = 4
_MIN_MASK_RATE = 0.002


def compute_mask_rates(counts: Array, half_rate_count: float = _HALF_RATE_COUNT) -> Array:
    """Computes masking probabilities. Rare categories get the highest: they resemble unseen ones.

    Args:
        counts: The row count of each category, shape [category_count].
        half_rate_count: The row count at which a category is masked half of the time.

    Returns:
        The probability for each code, shape [category_count + 1]. That of UNKNOWN is 0.
    """
    rates = np.maximum(half_rate_count / (half_rate_count + counts), _MIN_MASK_RATE)
    return np.concatenate([[0], rates]).astype(np.float32)


def mask_rare_categories(codes: Array, mask_rates: list[Array], rng: np.random.Generator) -> Array:
    """Replaces random entries of `codes`, shape [..., column_count], with UNKNOWN.

    `mask_rates[column_index][code]` is the probability that `code` is replaced. `rng` is sampled
    once for each entry.
    """
    probabilities = np.empty(codes.shape, np.float32)
    for column_index, column_rates in enumerate(mask_rates):
        probabilities[..., column_index] = column_rates.take(codes[..., column_index])
    return np.where(rng.random(codes.shape, np.float32) < probabilities, UNKNOWN, codes)
