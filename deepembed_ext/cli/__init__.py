"""The `deepembed` command. Each subcommand is a module with `run`, imported only when it runs."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._utils.data_warning import DataWarning
from .arguments import add_table_commands, parse_positive_int
from .error_messages import format_error


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Builds the parser of every subcommand, without importing torch."""
    parser = _ArgumentParser(
        prog="deepembed", description="Deep-embedded networks on fused kernels."
    )
    parser.add_argument("--version", action="version", version=f"deepembed_ext {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_table_commands(commands)

    demo = commands.add_parser("demo", help="train on synthetic sales, and compare with PyTorch")
    demo.add_argument(
        "--stores", dest="store_count", type=parse_positive_int, default=100, metavar="N"
    )
    demo.add_argument("--epochs", type=parse_positive_int, default=6, metavar="N")
    demo.add_argument(
        "--output-directory",
        type=Path,
        default=Path("demo_output"),
        metavar="DIR",
        help="where to write the synthetic data as CSV files (default: demo_output)",
    )

    commands.add_parser("doctor", help="report the build, and check the kernels on this hardware")

    bench = commands.add_parser("bench", help="time the kernels against PyTorch")
    bench.add_argument(
        "only", nargs="*", help="substrings of workload names, such as step or lstm/28"
    )
    bench.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    bench.add_argument(
        "--rounds",
        type=parse_positive_int,
        default=15,
        help="timed repetitions of each implementation",
    )
    bench.add_argument("--no-compile", action="store_true", help="skip the torch.compile baseline")
    bench.add_argument(
        "--default-allocator",
        action="store_true",
        help="let malloc return freed memory to the system, which slows PyTorch most",
    )
    bench.add_argument(
        "--json", dest="json_path", type=Path, metavar="FILE", help="also write the results here"
    )
    return parser


@contextmanager
def _print_data_warnings() -> Iterator[None]:
    """Prints each distinct DataWarning once, as a line of the command's output."""
    printed_messages, show_other_warning = set(), warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any) -> None:
        if not issubclass(category, DataWarning):
            show_other_warning(message, category, *args)
        elif str(message) not in printed_messages:
            printed_messages.add(str(message))
            print(f"Warning: {format_error(message)}")

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default sys.argv[1:], and returns its exit code."""
    options = vars(build_parser().parse_args(argv))
    # torch reads these on import. Its profiler would otherwise print between the rows of a table.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _print_data_warnings():
            exit_code: int = import_module(f".{options.pop('command')}", __name__).run(**options)
    except (FloatingPointError, ImportError, MemoryError, OSError, ValueError) as error:
        print(f"deepembed: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return exit_code
