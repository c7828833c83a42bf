"""The ablation patches private names, so a rename in the package would break it unnoticed."""

import pytest

from benchmarks.accuracy.ablation import SERIES_STEPS, TABLE_STEPS

STEPS = TABLE_STEPS | SERIES_STEPS


@pytest.mark.parametrize("step", STEPS)
def test_patched_attribute_exists(step):
    target, attribute, replacement = STEPS[step]
    assert callable(getattr(target, attribute)) == callable(replacement)
