"""Atomic file writes: the destination is either fully replaced or unchanged."""

import errno
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from .types import StrPath

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_writable(path: StrPath) -> None:
    """Raises OSError if `path` cannot be written, so that a long computation can fail early."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the directory {path.parent} is read-only")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` only if the block ends without an error.

    Where the file system allows it, the temporary file has no name in any directory, so even
    SIGKILL leaves nothing. Writers must open the path, and not rename it or rely on its suffix.
    """
    check_writable(path)
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    # A fixed length, because `path.name` may already have the maximum length.
    named_path = path.with_name(f".deepembed-{secrets.token_hex(6)}.tmp")
    with _exit_on_termination(), ExitStack() as stack:
        stack.callback(named_path.unlink, missing_ok=True)
        if (descriptor := _open_unnamed_file(path.parent)) is not None:
            temporary_path = _DESCRIPTOR_DIRECTORY / str(descriptor)
        else:
            descriptor = os.open(named_path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
            temporary_path = named_path
        stack.callback(os.close, descriptor)
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        try:
            yield temporary_path
            os.fsync(descriptor)
        except OSError as error:
            is_write_error = error.filename is None and error.errno in _WRITE_ERRORS
            if is_write_error or str(error.filename) == str(temporary_path):
                error.filename = str(path)
            raise
        if temporary_path != named_path:
            # Passing a directory descriptor selects linkat, which follows the link in /proc.
            os.link(temporary_path, named_path, src_dir_fd=descriptor, follow_symlinks=True)
        named_path.replace(path)


def _open_unnamed_file(directory: Path) -> int | None:
    if not (hasattr(os, "O_TMPFILE") and _DESCRIPTOR_DIRECTORY.is_dir()):
        return None
    try:
        return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:  # not supported by the file system, such as NFS
        return None


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Converts an unhandled SIGTERM to SystemExit, so that writers delete their temporary files."""

    def raise_system_exit(signal_number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
