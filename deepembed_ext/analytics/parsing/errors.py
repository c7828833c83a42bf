"""The error for a text value that cannot be parsed.

Messages in `parsing` and `files` write a Python parameter in backticks, as in `skip_rows=2`. The
command line relies on that form to replace the parameter with its flag.
"""


class ParseError(ValueError):
    """Stores the value separately from the problem, so that a file reader can add the line.

    Attributes:
        column: The column's name.
        value: The offending text, without surrounding whitespace.
        problem: The rest of a sentence whose subject is `value`.
    """

    def __init__(self, column: object, value: str, problem: str) -> None:
        super().__init__(column, value, problem)
        self.column, self.value, self.problem = column, value, problem

    def __str__(self) -> str:
        return f"column {self.column!r}: {self.value[:60]!r} {self.problem}"
