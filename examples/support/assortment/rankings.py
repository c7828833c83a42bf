"""The rank-based choice model, and its fitting by column generation with HiGHS."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

# The pricing subproblem enumerates every subset of the options that are sometimes absent.
MAX_OPTIONAL_COUNT = 16


@dataclass(frozen=True)
class Rankings:
    """Each customer samples a ranking and chooses its highest-ranked offered option."""

    orders: np.ndarray  # [rankings, options]: all the options, best first
    weights: np.ndarray  # [rankings], summing to 1

    def predict_shares(self, offered: np.ndarray) -> np.ndarray:
        """Returns choice probabilities for the mask `offered`. Both are [assortments, options]."""
        choices = compute_choices(self.orders, offered)
        return np.stack(
            [(choices == option) @ self.weights for option in range(offered.shape[1])], 1
        )


def compute_choices(orders: np.ndarray, offered: np.ndarray) -> np.ndarray:
    """Returns the option that each of `orders` chooses from `offered`: [assortments, rankings]."""
    return orders[np.arange(len(orders)), offered[:, orders].argmax(2)]


def fit(offered: np.ndarray, sales: np.ndarray, tolerance: float = 1e-3) -> Rankings:
    """Minimizes the total variation distance (half the L1 error) from the observed `sales`.

    `offered` and `sales` have shape [assortments, options]. The result is within `tolerance` of the
    best mixture of all possible rankings. It keeps every generated ranking, including those with
    weight 0.
    """
    if offered.shape != sales.shape or not np.all(sales >= 0) or not sales.any():
        raise ValueError(
            f"sales {sales.shape} must have the shape of offered {offered.shape}, "
            "be non-negative and not all be 0"
        )
    if sales[~offered].any():
        raise ValueError("an option that was not offered has sales")
    options = np.arange(offered.shape[1])
    orders = np.array([np.roll(options, -first_option) for first_option in options])
    while True:
        weights, rewards, threshold = _solve_master(
            _build_incidence_matrix(orders, offered, sales), sales
        )
        candidates, total_rewards = find_best_rankings(offered, rewards)
        # The weights sum to 1, so the best reduced cost bounds the remaining improvement. 1e-6 is
        # HiGHS's tolerance, below which an existing ranking could be added indefinitely.
        is_improving = total_rewards - threshold > max(tolerance, 1e-6)
        if not is_improving.any():
            return Rankings(orders, weights)
        orders = np.concatenate([orders, candidates[is_improving]])


def refit_weights(
    model: Rankings, offered: np.ndarray, sales: np.ndarray, step_count: int
) -> Rankings:
    """Refits `model`'s weights by `step_count` expectation-maximization steps from uniform.

    The L1 fit assigns probability 0 to rare choices in assortments with few sales. `offered` and
    `sales` are as in `fit`.
    """
    incidence = _build_incidence_matrix(model.orders, offered, sales)
    positive_sales = sales[sales > 0]
    weights = np.full(len(model.orders), 1 / len(model.orders))
    for _ in range(step_count):
        weights *= (positive_sales / (incidence @ weights)) @ incidence / positive_sales.sum()
    return Rankings(model.orders, weights)


def find_best_rankings(offered: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each first option, returns the ranking with the highest total reward, and that total.

    `offered` and `rewards` have shape [assortments, options]. `rewards` is non-negative, and 0
    where an option is absent. An option is chosen in the assortments that contain no higher-ranked
    option, regardless of their order, so dynamic programming over the set of higher-ranked options
    is exact.
    """
    is_optional = ~offered.all(0)
    optional_count = int(is_optional.sum())
    if optional_count > MAX_OPTIONAL_COUNT:
        raise ValueError(
            f"{optional_count} options are sometimes absent, but the limit is {MAX_OPTIONAL_COUNT}"
        )
    bits = np.zeros(len(is_optional), int)
    bits[is_optional] = 1 << np.arange(optional_count)
    terminal_state = 1 << optional_count
    subsets = np.arange(terminal_state)[:, None]
    gains = (subsets & (offered @ bits) == 0) @ rewards
    # No reward follows an option that is always offered. Repeating an option also terminates.
    next_state = np.where(subsets | bits == subsets, terminal_state, subsets | bits)
    sizes, value_to_go = (subsets & bits > 0).sum(1), np.zeros(terminal_state + 1)
    for size in range(optional_count, -1, -1):
        states = np.flatnonzero(sizes == size)
        gains[states] += value_to_go[next_state[states]]
        value_to_go[states] = gains[states].max(1)

    orders = []
    for first_option in range(len(bits)):
        order, state = [first_option], next_state[0, first_option]
        while state != terminal_state:
            order.append(gains[state].argmax())
            state = next_state[state, order[-1]]
        orders.append(list(dict.fromkeys([*order, *range(len(bits))])))
    return np.array(orders), gains[0]


def _build_incidence_matrix(
    orders: np.ndarray, offered: np.ndarray, sales: np.ndarray
) -> sparse.csr_array:
    """One row per (assortment, option) pair with sales: 1 for each ranking that chooses it."""
    assortment, option = sales.nonzero()
    return sparse.csr_array(
        compute_choices(orders, offered)[assortment] == option[:, None], dtype=float
    )


def _solve_master(
    incidence: sparse.csr_array, sales: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the weights, then the duals: a reward per choice and the threshold for new rankings.

    An assortment's shares sum to 1, so its positive and negative errors are equal. Counting only
    the underpredictions removes the rows with no sales and half the slack variables.
    """
    (row_count, ranking_count), has_sales = incidence.shape, sales > 0
    visit_counts = sales.sum(1)[has_sales.nonzero()[0]]
    result = linprog(
        np.r_[np.zeros(ranking_count), visit_counts / sales.sum()],
        A_ub=-sparse.hstack([incidence, sparse.identity(row_count)]),
        b_ub=-sales[has_sales] / visit_counts,
        A_eq=[np.r_[np.ones(ranking_count), np.zeros(row_count)]],
        b_eq=[1],
        method="highs-ds",
        options={"presolve": False},
    )
    if not result.success:
        raise RuntimeError(f"HiGHS failed: {result.message}")
    rewards = np.zeros(sales.shape)
    rewards[has_sales] = -result.ineqlin.marginals
    return result.x[:ranking_count].clip(0), rewards, -result.eqlin.marginals[0]
