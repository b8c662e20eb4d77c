"""Local files, with TensorFlow's names and errors. Text is UTF-8."""

import glob
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from treefold.graph import errors

__all__ = ["Copy", "DeleteRecursively", "Exists", "FastGFile", "GFile", "Glob", "IsDirectory"]
__all__ += ["ListDirectory", "MakeDirs", "MkDir", "Open", "Remove", "Rename", "Walk"]

Name = str | os.PathLike[str]


def Exists(filename: Name) -> bool:
    """Whether a file or folder exists.

    Args:
        filename: Its path.

    Returns:
        True if it does.

    Examples:
        >>> tf.gfile.Exists("."), tf.gfile.Exists("missing.txt")
        (True, False)
    """
    return os.path.exists(filename)


def IsDirectory(dirname: Name) -> bool:
    """Whether a path names a folder.

    Args:
        dirname: The path.

    Returns:
        False for a file, or if nothing is there.

    Examples:
        >>> tf.gfile.IsDirectory("."), tf.gfile.IsDirectory("missing")
        (True, False)
    """
    return os.path.isdir(dirname)


def Walk(top: Name, in_order: bool = True) -> Iterator[tuple[str, list[str], list[str]]]:
    """Visit a folder and all those below it.

    Args:
        top: The folder.
        in_order: Whether a folder comes before those inside it, instead of after.

    Returns:
        An iterator of each folder's path, the names of its folders, and those of its files.

    Examples:
        >>> tf.gfile.MakeDirs("data")
        >>> tf.gfile.Open("data/a.txt", "w").close()
        >>> list(tf.gfile.Walk("data"))
        [('data', [], ['a.txt'])]
    """
    return os.walk(top, in_order)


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
    """Open a local file. Text is UTF-8.

    Args:
        name: Its path.
        mode: As for `open`. With "w" or "a", `write` takes both text and bytes.

    Returns:
        A file object.

    Raises:
        tf.errors.NotFoundError: If the file to read, or the folder to write in, is missing.

    Examples:
        >>> with tf.gfile.GFile("a.txt", "w") as file:
        ...     _ = file.write("hello")
        >>> with tf.gfile.GFile("a.txt") as file:
        ...     file.read()
        'hello'
    """
    if mode.strip("b") in ("w", "a"):
        return _Writer(io.FileIO(name, mode))
    return open(name, mode) if "b" in mode else open(name, mode, encoding="utf-8", newline="\n")


Open = FastGFile = GFile


def Glob(filename: Name | list[Name]) -> list[str]:
    """The paths that match a pattern.

    Args:
        filename: A pattern with `*`, `?` or `[...]`, or a list of patterns.

    Returns:
        The paths, sorted for each pattern.

    Examples:
        >>> tf.gfile.Open("a.txt", "w").close()
        >>> tf.gfile.Glob("*.txt")
        ['a.txt']
    """
    patterns = filename if isinstance(filename, list) else [filename]
    return [x for pattern in patterns for x in sorted(glob.glob(os.fspath(pattern)))]


@_as_op_errors()
def ListDirectory(dirname: Name) -> list[str]:
    """The names of the files and folders in a folder.

    Args:
        dirname: The folder.

    Returns:
        The names, in no fixed order.

    Raises:
        tf.errors.NotFoundError: If it is missing.

    Examples:
        >>> tf.gfile.MakeDirs("data/train")
        >>> tf.gfile.ListDirectory("data")
        ['train']
    """
    return os.listdir(dirname)


@_as_op_errors()
def MakeDirs(dirname: Name) -> None:
    """Create a folder and those above it, unless they exist.

    Args:
        dirname: The folder.

    Raises:
        tf.errors.AlreadyExistsError: If a file has this path.

    Examples:
        >>> tf.gfile.MakeDirs("data/train")
        >>> tf.gfile.IsDirectory("data/train")
        True
    """
    os.makedirs(dirname, exist_ok=True)


MkDir = MakeDirs


@_as_op_errors()
def Remove(filename: Name) -> None:
    """Delete a file.

    Args:
        filename: Its path.

    Raises:
        tf.errors.NotFoundError: If it is missing.

    Examples:
        >>> tf.gfile.Open("a.txt", "w").close()
        >>> tf.gfile.Remove("a.txt")
        >>> tf.gfile.Exists("a.txt")
        False
    """
    os.remove(filename)


@_as_op_errors()
def DeleteRecursively(dirname: Name) -> None:
    """Delete a folder with all that is in it.

    Args:
        dirname: The folder.

    Raises:
        tf.errors.NotFoundError: If it is missing.

    Examples:
        >>> tf.gfile.MakeDirs("data/train")
        >>> tf.gfile.DeleteRecursively("data")
        >>> tf.gfile.Exists("data")
        False
    """
    shutil.rmtree(dirname)


def _free(path: Name, overwrite: bool) -> Name:
    if not overwrite and Exists(path):
        raise errors.AlreadyExistsError(f"{path} exists already")
    return path


@_as_op_errors()
def Copy(oldpath: Name, newpath: Name, overwrite: bool = False) -> None:
    """Copy a file's contents.

    Args:
        oldpath: The file.
        newpath: The path of the copy.
        overwrite: Whether to replace a file that is there.

    Raises:
        tf.errors.NotFoundError: If `oldpath` is missing.
        tf.errors.AlreadyExistsError: If `newpath` exists, without `overwrite`.

    Examples:
        >>> tf.gfile.Open("a.txt", "w").close()
        >>> tf.gfile.Copy("a.txt", "b.txt")
        >>> tf.gfile.Glob("*.txt")
        ['a.txt', 'b.txt']
    """
    shutil.copyfile(oldpath, _free(newpath, overwrite))


@_as_op_errors()
def Rename(oldname: Name, newname: Name, overwrite: bool = False) -> None:
    """Move a file or folder.

    Args:
        oldname: Its path.
        newname: Its new path.
        overwrite: Whether to replace a file that is there.

    Raises:
        tf.errors.NotFoundError: If `oldname` is missing.
        tf.errors.AlreadyExistsError: If `newname` exists, without `overwrite`.

    Examples:
        >>> tf.gfile.Open("a.txt", "w").close()
        >>> tf.gfile.Rename("a.txt", "b.txt")
        >>> tf.gfile.Glob("*.txt")
        ['b.txt']
    """
    os.replace(oldname, _free(newname, overwrite))
