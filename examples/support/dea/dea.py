"""Exact efficiency scores of data envelopment analysis (DEA), by HiGHS."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import linprog

# Independent linear programs per linprog call. Fewer increase SciPy's overhead per program, and
# more slow the simplex method down.
PROGRAMS_PER_CALL = 200


def compute_efficiency(
    inputs: ArrayLike,
    outputs: ArrayLike,
    returns: Literal["crs", "vrs"] = "crs",
    orientation: Literal["input", "output"] = "input",
) -> np.ndarray:
    """Scores each unit against its set: `inputs` and `outputs` are [..., units, columns].

    Returns shape [..., units]. With `orientation` "input", the score (at most 1) is the smallest
    fraction of the unit's inputs from which a combination of units produces its outputs. With
    "output", the score (at least 1) is the largest multiple of its outputs that a combination
    produces from its inputs. With variable `returns` to scale ("vrs"), the combination's weights
    sum to 1.
    """
    x, y = np.asarray(inputs, float), np.asarray(outputs, float)
    if returns not in ("crs", "vrs") or orientation not in ("input", "output"):
        raise ValueError(
            "returns must be 'crs' or 'vrs', and orientation 'input' or 'output', "
            f"but got {returns=} and {orientation=}"
        )
    if x.ndim < 2 or x.shape[:-1] != y.shape[:-1] or not (x.size and y.size):
        raise ValueError(f"inputs {x.shape} and outputs {y.shape} need a row for each unit")
    values = np.concatenate([x, y], -1)
    if not np.all(np.isfinite(values) & (values > 0)):
        raise ValueError("inputs and outputs must be positive and finite")
    sets = values.reshape(-1, *values.shape[-2:])
    is_input = np.arange(sets.shape[-1]) < x.shape[-1]
    sets_per_call = max(1, PROGRAMS_PER_CALL // sets.shape[1])
    scores = [
        _solve_programs(
            sets[start : start + sets_per_call], is_input, returns == "vrs", orientation == "input"
        )
        for start in range(0, len(sets), sets_per_call)
    ]
    return np.concatenate(scores).reshape(x.shape[:-1])


def _solve_programs(
    sets: np.ndarray, is_input: np.ndarray, is_convex: bool, is_input_oriented: bool
) -> np.ndarray:
    """Solves one program per unit. Its variables are the score, then a weight for each peer."""
    unit_count, column_count = sets.shape[1:]
    # Dividing by the unit's values makes the solver's tolerances independent of column scale.
    peers = (
        (sets[:, None] / sets[:, :, None]).reshape(-1, unit_count, column_count).transpose(0, 2, 1)
    )
    program_count = len(peers)
    sign = np.where(is_input, 1.0, -1.0)
    is_scaled = is_input == is_input_oriented
    rows = np.concatenate([np.tile(-1.0 * is_scaled[:, None], (program_count, 1, 1)), peers], 2)
    is_score = np.arange(unit_count + 1) == 0
    weight_sum_rows = np.tile(1.0 * ~is_score, (program_count, 1, 1))
    result = linprog(
        np.tile(is_score * (1.0 if is_input_oriented else -1.0), program_count),
        A_ub=_make_block_diagonal(sign[:, None] * rows),
        b_ub=np.tile(sign * ~is_scaled, program_count),
        A_eq=_make_block_diagonal(weight_sum_rows) if is_convex else None,
        b_eq=np.ones(program_count) if is_convex else None,
        method="highs-ds",
        options={"presolve": False},
    )
    if not result.success:
        raise RuntimeError(f"HiGHS failed: {result.message}")
    return result.x[:: unit_count + 1]


def _make_block_diagonal(blocks: np.ndarray) -> sparse.bsr_array:
    return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))
