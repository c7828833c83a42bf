"""Feature importance, partial dependence, Shapley values and embedding maps of a fitted model."""

from .explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
