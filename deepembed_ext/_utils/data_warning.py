"""The warning category for input that is usable, but probably not what its user intended."""


class DataWarning(UserWarning):
    """Rows were dropped, or a column has many unknown values. The command line prints these."""
