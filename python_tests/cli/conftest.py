import shlex

import pytest

from deepembed_ext.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command_line, exit_code=0):
        assert main(shlex.split(command_line)) == exit_code
        output = capsys.readouterr()
        assert len(output.err.splitlines()) == exit_code
        return output.out + output.err

    return run
