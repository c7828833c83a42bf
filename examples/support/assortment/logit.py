"""The multinomial logit, with intercepts and price sensitivity that depend on the household."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from .choices import ChoiceModel, Visits


def fit(visits: Visits, penalty: ArrayLike) -> ChoiceModel:
    """Maximizes the likelihood of `visits`, with a ridge `penalty` on the attribute coefficients.

    A sequence gives one penalty per categorical column, then one for all numeric columns.
    """
    unique_visits, sales = visits.aggregate_sales(
        np.c_[visits.offered, visits.log_prices, visits.cats, visits.nums]
    )
    design = _build_design_matrix(unique_visits)
    visit_counts = sales.sum(1, keepdims=True)
    has_sales = sales > 0
    widths = [*visits.cardinalities, visits.nums.shape[1]]
    # A small penalty keeps the intercept finite for an option that is never chosen.
    ridge = np.r_[1e-3, np.repeat(np.broadcast_to(penalty, len(widths)), widths)][:, None]
    # Diagonal preconditioner for L-BFGS: rare and common columns differ widely in curvature.
    scale = (0.1 * design.power(2).T @ visit_counts + ridge) ** -0.5

    def unpack_weights(flat_weights: np.ndarray) -> np.ndarray:
        return scale * flat_weights.reshape(len(ridge), -1)

    def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = unpack_weights(flat_weights)
        log_probabilities = _compute_log_probabilities(design @ weights, unique_visits)
        residuals = visit_counts * np.exp(log_probabilities) - sales
        gradient = (
            design.T @ np.c_[residuals, (residuals * unique_visits.log_prices).sum(1)]
            + ridge * weights
        )
        loss = (ridge * weights**2).sum() / 2 - sales[has_sales] @ log_probabilities[has_sales]
        return loss, (scale * gradient).ravel()

    initial_weights = np.zeros(len(ridge) * (sales.shape[1] + 1))
    result = minimize(
        compute_loss_and_gradient,
        initial_weights,
        jac=True,
        method="L-BFGS-B",
        options={"ftol": 1e-8},
    )
    if not result.success:
        raise RuntimeError(f"the logit did not converge: {result.message}")
    fitted_weights = unpack_weights(result.x)

    def predict(new_visits: Visits) -> np.ndarray:
        coefficients = _build_design_matrix(new_visits) @ fitted_weights
        return np.exp(_compute_log_probabilities(coefficients, new_visits))

    return predict


def _build_design_matrix(visits: Visits) -> sparse.csr_array:
    levels = zip(visits.cardinalities, visits.cats.T, strict=True)
    one_hot = [sparse.identity(cardinality, format="csr")[codes] for cardinality, codes in levels]
    constant, nums = map(sparse.csr_array, [np.ones((len(visits), 1)), visits.nums])
    return sparse.csr_array(sparse.hstack([constant, *one_hot, nums]))


def _compute_log_probabilities(coefficients: np.ndarray, visits: Visits) -> np.ndarray:
    """`coefficients` has an intercept for each option, then the coefficient of log price."""
    utilities = coefficients[:, :-1] + coefficients[:, -1:] * visits.log_prices
    return log_softmax(np.where(visits.offered, utilities, -np.inf), axis=1)
