"""Finds the revenue-maximizing assortment. Option 0, no purchase, is always offered."""

from itertools import product

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from .rankings import Rankings


def enumerate_assortments(product_count: int, capacity: int) -> np.ndarray:
    """Returns all masks with at most `capacity` products: [assortments, 1 + product_count]."""
    masks = product([False, True], repeat=product_count)
    return np.array([(True, *mask) for mask in masks if sum(mask) <= capacity])


def find_best_assortment(model: Rankings, revenues: np.ndarray, capacity: int) -> np.ndarray:
    """Returns the mask of at most `capacity` products that maximizes expected revenue.

    `revenues` has one entry per option of `model`. The integer program's variables are x[i],
    whether option i is offered, then y[k, p], whether ranking k chooses its p-th option. Integer x
    determines y, so y can be continuous.
    """
    is_used = model.weights > 0
    orders, weights = model.orders[is_used], model.weights[is_used]
    ranking_count, option_count = orders.shape
    ranking_identity = sparse.identity(ranking_count)
    is_offered = sparse.identity(option_count, format="csr")[orders.ravel()]
    chooses_lower_ranked = sparse.kron(
        ranking_identity, np.triu(np.ones((option_count, option_count)), 1)
    )
    chooses_any = sparse.kron(ranking_identity, np.ones((1, option_count)))
    variables = np.arange(option_count + orders.size)
    is_x = variables < option_count
    result = milp(
        -np.r_[np.zeros(option_count), (weights[:, None] * revenues[orders]).ravel()],
        integrality=is_x,
        bounds=Bounds(variables == 0, 1),
        constraints=[
            # A ranking chooses exactly one option, which is offered, and skips no offered option.
            LinearConstraint(
                sparse.hstack([sparse.csr_array((ranking_count, option_count)), chooses_any]), 1, 1
            ),
            LinearConstraint(sparse.hstack([-is_offered, sparse.identity(orders.size)]), ub=0),
            LinearConstraint(sparse.hstack([is_offered, chooses_lower_ranked]), ub=1),
            LinearConstraint(is_x, ub=1 + capacity),
        ],
        options={"mip_rel_gap": 0},
    )
    if not result.success:
        raise RuntimeError(f"HiGHS failed: {result.message}")
    return result.x[:option_count] > 0.5
