"""Writes a pip index for each variant's directory of wheels."""

import argparse
import hashlib
from html import escape
from pathlib import Path
from urllib.parse import quote

PROJECT = "deepembed-ext"  # as pip normalizes the name


def _write_page(directory: Path, links: dict[str, str]) -> None:
    anchors = [f'<a href="{escape(url)}">{escape(text)}</a><br>' for text, url in links.items()]
    lines = ["<!DOCTYPE html>", f"<title>{PROJECT}</title>", *anchors, ""]
    (directory / "index.html").write_text("\n".join(lines))


def write_index(variant_directory: Path) -> None:
    """Indexes the wheels in `variant_directory`/PROJECT, with relative links."""
    links = {}
    for wheel in sorted((variant_directory / PROJECT).glob("*.whl")):
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        links[wheel.name] = f"{quote(wheel.name)}#sha256={digest}"
    _write_page(variant_directory / PROJECT, links)
    _write_page(variant_directory, {PROJECT: f"{PROJECT}/"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m release.index", description=__doc__)
    parser.add_argument("directory", type=Path, help=f"contains VARIANT/{PROJECT}/*.whl")
    directory = parser.parse_args().directory
    variant_directories = {wheel.parents[1] for wheel in directory.glob(f"*/{PROJECT}/*.whl")}
    if not variant_directories:
        parser.error(f"no wheels in {directory}/*/{PROJECT}")
    for variant_directory in variant_directories:
        write_index(variant_directory)


if __name__ == "__main__":
    main()
