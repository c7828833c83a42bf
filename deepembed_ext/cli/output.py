"""Validates output paths, and prints scores."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from .._utils.atomic_write import check_writable
from ..analytics.core.scores import Scores
from ..analytics.core.serialization import check_model_destination, is_model_file
from ..analytics.files import check_output
from ..analytics.files.types import get_suffix


def _check_destination(path: Path, input_paths: Iterable[Path | None]) -> None:
    check_writable(path)
    for input_path in filter(None, input_paths):
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise ValueError(f"{path} is an input too: write to another file")
        if input_path.is_dir() and path.resolve().is_relative_to(input_path.resolve()):
            raise ValueError(f"{path} is inside the input {input_path}: write to another directory")


def check_output_path(path: Path, *input_paths: Path | None) -> None:
    """Raises if `path` is not writable, is an input, or is a file of another type than its name."""
    _check_destination(path, input_paths)
    if path.is_file() and (is_model_file(path) or get_suffix(path.resolve()) != get_suffix(path)):
        raise ValueError(f"{path} holds another type of file: remove it, or write to another file")


def check_model_output(path: Path, *input_paths: Path | None) -> None:
    """Raises if `path` is not writable, is an input, or is another type of file."""
    _check_destination(path, input_paths)
    check_model_destination(path)
    if path.is_file() and path.stat().st_size and not is_model_file(path):
        raise ValueError(f"{path} exists and is not a model: remove it, or write to another file")


def check_output_arguments(args: Namespace) -> None:
    """Validates --out, which names a table, and --plot before any training starts."""
    input_paths = [getattr(args, name, None) for name in ("data", "future_data", "model")]
    if args.out:
        check_output(args.out)
        check_output_path(args.out, *input_paths)
    if plot_path := getattr(args, "plot", None):
        check_output_path(plot_path, *input_paths)
        if plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, but is {plot_path}")


def print_scores(scores: Scores, title: str, baseline_name: str) -> None:
    """Prints one row for each metric: the model's score, then the baseline's."""
    if scores:
        width = max(map(len, [title, *scores]))
        print(f"{title:{width}}{'model':>12}{baseline_name:>18}")
        for metric, (model_score, baseline_score) in scores.items():
            print(f"{metric:{width}}{model_score:12.5g}{baseline_score:18.5g}")
