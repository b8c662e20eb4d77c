"""Write a file so that it is never seen half written, even after a crash or a power cut.

The data goes to a draft in the same folder, which then takes the file's place. In other ways it is
like writing to the file itself: a symbolic link is followed, and the permissions stay.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

if sys.platform != "win32":
    import fcntl

_DRAFT = ".treefold-{}.tmp"


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file's contents. When this returns, they are on the disk under its name."""
    if path.exists() and not path.is_file():  # A pipe or `/dev/null` must not be replaced.
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    _remove_abandoned_drafts(path.parent)
    draft, is_new = path.with_name(_DRAFT.format(uuid4().hex)), not path.exists()
    try:
        # Nobody else may open the draft of a private file before it has the file's permissions.
        mode = 0o666 if is_new else 0o600
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            _lock(file)
            if not is_new:
                _copy_permissions(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _copy_permissions(source: Path, draft: Path) -> None:
    if sys.platform != "win32":
        status = source.stat()
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):  # Only root may give a file away.
                os.chown(draft, owner, group)
    with suppress(OSError):  # Some file systems have no permissions.
        shutil.copystat(source, draft)
        os.utime(draft)


def _sync_folder(folder: Path) -> None:
    """Put a rename on the disk, which syncing the file itself does not do."""
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _lock(file: BinaryIO) -> bool:
    """Try to take a lock that lasts until the file is closed, or its process is killed."""
    if sys.platform != "win32":  # where an open file cannot be deleted anyway
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts of writers that were killed."""
    for draft in folder.glob(_DRAFT.format("*")):
        with suppress(OSError):
            if not draft.stat().st_size:  # Its writer may be about to take the lock.
                continue
            with draft.open("rb") as file:
                is_abandoned = _lock(file)
            if is_abandoned:
                draft.unlink()
