"""Compares column names and category labels without regard to letter case and padding."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

# An uppercase letter after a lowercase one that starts no word: "aB3x", but not "McDonald".
_IRREGULAR_CASE = re.compile(r"[a-z]\d*[A-Z](?![a-z]{2})")
_CAPS_LOCK_WORD = re.compile(r"[a-z][A-Z]{2,}")
_SAMPLE_SIZE = 10_000
_MIN_CODE_COUNT, _MIN_CODE_FRACTION = 10, 0.1


def fold_label(label: str) -> str:
    """Returns the key by which `label` is compared: " New  YORK" gives "new york"."""
    return " ".join(unicodedata.normalize("NFC", label).split()).casefold()


def are_case_sensitive_codes(labels: Sequence[str]) -> bool:
    """Returns whether the distinct `labels` use letter case as data, as base-62 ids do.

    One irregular spelling, such as "PhD", is no evidence. Many are, and so are two of one word.
    """
    sample = sorted(labels)[:: len(labels) // _SAMPLE_SIZE + 1]
    codes = [
        label
        for label in sample
        if _IRREGULAR_CASE.search(label)
        and " " not in label
        and not _CAPS_LOCK_WORD.fullmatch(label)
    ]
    has_many_codes = len(codes) >= max(_MIN_CODE_COUNT, _MIN_CODE_FRACTION * len(sample))
    has_collision = max(Counter(map(str.lower, codes)).values(), default=0) > 1
    return has_many_codes or (has_collision and len(codes) >= _MIN_CODE_FRACTION * len(sample))


def match_names(actual_names: Iterable[str], expected_names: Iterable[str]) -> dict[str, str]:
    """Maps each of `actual_names` that is another spelling of an absent expected name to that name.

    Raises:
        ValueError: Several of `actual_names` are spellings of one absent name.
    """
    actual, expected = dict.fromkeys(actual_names), dict.fromkeys(expected_names)
    absent_names = [name for name in expected if name not in actual]
    candidates = defaultdict(list)
    for name in actual if absent_names else ():
        if name not in expected:
            candidates[fold_label(name)].append(name)
    absent_counts = Counter(map(fold_label, absent_names))
    renames = {}
    for name in absent_names:
        matches = candidates[fold_label(name)]
        if len(matches) > 1:
            raise ValueError(
                f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}; rename one"
            )
        if matches and absent_counts[fold_label(name)] == 1:
            renames[matches[0]] = name
    return renames
