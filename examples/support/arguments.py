"""The command-line arguments that all examples share."""

import argparse
from pathlib import Path


def parse_args(description: str | None) -> argparse.Namespace:
    """Parses --data, --out and --quick. `description` is the text that --help prints."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="see docs/data.md for its files"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="output directory for figures")
    parser.add_argument("--quick", action="store_true", help="a smaller, less accurate run")
    return parser.parse_args()
