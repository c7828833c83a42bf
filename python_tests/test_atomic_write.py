"""A failed or killed write leaves the destination unchanged, and no other file."""

import errno
import signal
import subprocess
import sys

import pytest

from deepembed_ext._utils import atomic_write

KILLED_WRITER_SCRIPT = """
import os, sys
from deepembed_ext._utils import atomic_write
if sys.argv[3] == "named":
    atomic_write._open_unnamed_file = lambda directory: None
with atomic_write.atomic_write(sys.argv[1]) as temporary_path:
    temporary_path.write_text("partial")
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize(
    ("signal_name", "file_type"), [("SIGKILL", "unnamed"), ("SIGTERM", "named")]
)
def test_a_killed_process_leaves_no_file(signal_name, file_type, tmp_path, pytestconfig):
    (path := tmp_path / "output").write_text("existing")
    signal_number = int(getattr(signal, signal_name))
    command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, path, str(signal_number), file_type]
    exit_code = subprocess.run(command, cwd=pytestconfig.rootpath, check=False).returncode
    assert exit_code in (-signal_number, 128 + signal_number)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing"]


@pytest.mark.parametrize("has_unnamed_files", [False, True])
def test_replacement_keeps_the_mode_and_errors_name_the_destination(
    has_unnamed_files, tmp_path, monkeypatch
):
    if not has_unnamed_files:
        monkeypatch.setattr(atomic_write, "_open_unnamed_file", lambda directory: None)
    (path := tmp_path / ("x" * 255)).touch(0o600)
    with atomic_write.atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
    with pytest.raises(OSError, match=path.name), atomic_write.atomic_write(path):
        raise OSError(errno.ENOSPC, "No space left")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
