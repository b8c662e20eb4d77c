"""Local files, with TensorFlow's names and errors. Text is UTF-8."""

import glob
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from treefold.graph import errors
from treefold.graph._left_out import explain_missing

__all__ = ["Copy", "DeleteRecursively", "Exists", "FastGFile", "GFile", "Glob", "IsDirectory"]
__all__ += ["ListDirectory", "MakeDirs", "MkDir", "Open", "Remove", "Rename", "Walk"]

Name = str | os.PathLike[str]
Exists, IsDirectory, Walk = os.path.exists, os.path.isdir, os.walk


@contextmanager
def _as_op_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise errors.NotFoundError(str(error)) from None
    except FileExistsError as error:
        raise errors.AlreadyExistsError(str(error)) from None


class _Writer(io.BufferedWriter):
    """Takes both text and bytes, whatever its mode."""

    def write(self, data: Any) -> int:
        return super().write(data.encode() if isinstance(data, str) else data)


@_as_op_errors()
def GFile(name: Name, mode: str = "r") -> IO[Any]:
    if mode.strip("b") in ("w", "a"):
        return _Writer(io.FileIO(name, mode))
    return open(name, mode) if "b" in mode else open(name, mode, encoding="utf-8", newline="\n")


Open = FastGFile = GFile


def Glob(filename: Name | list[Name]) -> list[str]:
    patterns = filename if isinstance(filename, list) else [filename]
    return [x for pattern in patterns for x in sorted(glob.glob(os.fspath(pattern)))]


@_as_op_errors()
def ListDirectory(dirname: Name) -> list[str]:
    return os.listdir(dirname)


@_as_op_errors()
def MakeDirs(dirname: Name) -> None:
    os.makedirs(dirname, exist_ok=True)


MkDir = MakeDirs


@_as_op_errors()
def Remove(filename: Name) -> None:
    os.remove(filename)


@_as_op_errors()
def DeleteRecursively(dirname: Name) -> None:
    shutil.rmtree(dirname)


def _free(path: Name, overwrite: bool) -> Name:
    if not overwrite and Exists(path):
        raise errors.AlreadyExistsError(f"{path} exists already")
    return path


@_as_op_errors()
def Copy(oldpath: Name, newpath: Name, overwrite: bool = False) -> None:
    shutil.copyfile(oldpath, _free(newpath, overwrite))


@_as_op_errors()
def Rename(oldname: Name, newname: Name, overwrite: bool = False) -> None:
    os.replace(oldname, _free(newname, overwrite))


if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
