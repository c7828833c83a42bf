import re
import shlex
from pathlib import Path

import pandas as pd
import torch

from deepembed_ext.cli import build_parser, main
from deepembed_ext.cli.demo_data import generate_sales, write_demo_files

COMMANDS_PAGE = Path(__file__).parents[2] / "docs" / "commands.md"


def write_small_demo_files(output_directory):
    torch.manual_seed(0)
    sales, codes = generate_sales(2)
    write_demo_files(output_directory, sales, codes[..., 2])


def test_existing_files_are_not_overwritten(tmp_path):
    (tmp_path / "sales.csv").write_text("user data")
    (tmp_path / "customers.csv").symlink_to(tmp_path / "missing.csv")
    write_small_demo_files(tmp_path)
    assert (tmp_path / "sales.csv").read_text() == "user data"
    assert not (tmp_path / "missing.csv").exists()
    assert (tmp_path / "new_customers.csv").exists()


def test_documented_commands_run_on_the_demo_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_small_demo_files(build_parser().parse_args(["demo"]).output_directory)
    for command_line in re.findall(
        r"(?m)^    deepembed (.* demo_output/.*)", COMMANDS_PAGE.read_text()
    ):
        args = shlex.split(command_line)
        if "--target" in args:
            args += ["--members", "1", "--epochs", "1"]
        assert main(args) == 0, command_line
    assert len(pd.read_csv("demo_output/forecast.csv")) == 2 * 14
    assert len(pd.read_csv("demo_output/predictions.csv")) == 200
