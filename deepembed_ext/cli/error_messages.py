"""Rewrites the Python parameters in library error messages as command-line flags."""

import re

# Library messages write a parameter in backticks, with or without a value: `skip_rows=2`.
_SUBSTITUTIONS = (
    (r"`day_first=True`", "--dates day-first"),
    (r"`day_first=False`", "--dates month-first"),
    (r"`day_first`", "--dates"),
    (r"`case_sensitive=True`", "--case-sensitive"),
    (r"`keep_totals=True`", "--keep-totals"),
    (r"set `allow_unknown=True`", "pass --allow-unknown"),
    (r"`date_format`", "--date-format"),
    (r"`date_format=(.+?)`", r"--date-format \1"),
    (r"`(missing|frequency)='?(\w+)'?`", r"--\1 \2"),
    (r"`min_history=(\d+)`", r"--min-history \1"),
    (r"`future`", "--future-data"),
    (r"`skip_rows`", "--skip-rows"),
    (r"`skip_rows=(\d+)`", r"--skip-rows \1"),
    (r"`(categorical|decimal|delimiter|encoding|sheet)`", r"--\1"),
    (r"`(categorical|decimal)=\[?(.+?)\]?`", r"--\1 \2"),
    (r"remove it from X, (.+) `keep=\[(.+?)\]`", r"pass --ignore \2, \1 --keep \2"),
    (r"`kinds=.+?` or ", ""),  # no flag corresponds to it
)


def format_error(error: BaseException | str) -> str:
    """Returns the message of `error` on one line, naming flags instead of Python parameters."""
    message = " ".join(str(error).split()) or "out of memory"  # MemoryError has no message
    for pattern, template in _SUBSTITUTIONS:
        message = re.sub(pattern, template, message)
    return message
