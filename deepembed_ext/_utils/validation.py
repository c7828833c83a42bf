"""Argument validation that the whole package shares."""

from numbers import Integral


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raises ValueError unless `value`, the argument `name`, is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}")
