"""Compile C++ for this processor, and keep the library on disk under a hash of all that went in."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from treefold._compile.errors import Unfusable
from treefold._files import write_atomically

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-march=native", "-fwrapv"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-w", "-fopenmp-simd"]
# A user's products must each be rounded, as in torch, or `a * a - a * a` would not be zero.
_FOR_KERNELS, _FOR_RUNTIME = "-ffp-contract=off", "-ffp-contract=fast"


class Library:
    """The library for some source. On a cache miss the compiler starts, and runs by itself.

    The user is then told its `name`, if it has one.
    """

    def __init__(self, source: str, name: str | None, flag: str = _FOR_KERNELS) -> None:
        command, identity = _compiler(os.environ.get("CXX", "c++"))
        self._source, self._flag, self._folder = source, flag, _folder()
        self._key, self._process = _digest((identity + flag + source).encode()), os.getpid()
        self._loaded = self._cached()
        if self._loaded:
            return
        if name:
            print(f"treefold: compiling {name}, once for this machine", file=sys.stderr)
        self._drafts = drafts = Path(tempfile.mkdtemp(prefix="treefold-"))
        (drafts / "source.cpp").write_text(source, "utf-8")
        command = [*command, flag, f"-I{_HERE}", f"{drafts}/source.cpp", "-o", f"{drafts}/library"]
        with (drafts / "errors").open("w") as errors:
            self._compiler = subprocess.Popen(command, stdout=errors, stderr=errors)
        self._end = weakref.finalize(self, _abandon, self._process, self._compiler, drafts)

    def _cached(self) -> ctypes.CDLL | None:
        # Loading a damaged library can kill the process, so its name has the hash of its contents.
        for path in self._folder.glob(f"{self._key}-*.so"):
            with suppress(OSError):
                if path.name == f"{self._key}-{_digest(path.read_bytes())}.so":
                    return ctypes.CDLL(str(path))
                path.unlink()
        return None

    def load(self) -> ctypes.CDLL:
        """Wait for the compiler, keep what it has made, and load that."""
        if not self._loaded and self._process != os.getpid():  # which cannot wait for its parent's
            self._loaded = Library(self._source, None, self._flag).load()
        if not self._loaded:
            if self._compiler.wait():
                errors = (self._drafts / "errors").read_text("utf-8", "replace")
                raise Unfusable(f"the C++ compiler failed with {errors:.300}")
            library = (self._drafts / "library").read_bytes()
            write_atomically(path := self._folder / f"{self._key}-{_digest(library)}.so", library)
            self._loaded = ctypes.CDLL(str(path))
            self._end()
        return self._loaded


def _abandon(process: int, compiler: subprocess.Popen[bytes], drafts: Path) -> None:
    if process == os.getpid():
        compiler.terminate()
        compiler.wait()
        shutil.rmtree(drafts, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


_runtime: list[Library] = []


def start_runtime(tells: bool) -> Library:
    """Start to compile the code that all kernels call, unless that has been done."""
    if not _runtime:
        source = (_HERE / "runtime.cpp").read_text("utf-8")
        _runtime.append(Library(source, "its runtime" if tells else None, _FOR_RUNTIME))
    return _runtime[0]


@functools.cache
def runtime() -> ctypes.CDLL:
    library = start_runtime(False).load()
    for function in (library.forward, library.backward):
        function.argtypes, function.restype = [ctypes.c_int64] * 3, ctypes.c_int64
    library.pack_weight.argtypes = [ctypes.c_int64] * 7
    return library


@functools.cache
def products() -> list[int]:
    """Return the addresses of the runtime's products of floats and of doubles."""
    return [ctypes.c_int64.in_dll(runtime(), f"product_of_{x}s").value for x in ("float", "double")]


def packed(x: Tensor, offset: int, depth: int, width: int, down: int, across: int) -> Tensor:
    """Return a matrix that lies in a tensor, in the layout that the runtime multiplies by."""
    found = torch.empty(depth * (width + 16), dtype=x.dtype, device=x.device)
    start, is_double = x.data_ptr() + offset * x.itemsize, x.dtype is torch.float64
    runtime().pack_weight(start, depth, width, down, across, found.data_ptr(), is_double)
    return found


def _folder() -> Path:
    """Return the cache folder, which lies among torch's own extensions."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions", "treefold")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _compiler(program: str) -> tuple[list[str], str]:
    """Return the command, and a text that changes with the compiler, processor or headers."""
    command = [*shlex.split(program), *_FLAGS]
    macros = _run([*command, "-dM", "-E", "-x", "c++", "-"], "")
    if sys.platform == "linux" and "__clang__" not in macros:
        command.append("-fopenmp")  # GCC's runtime is torch's, and a second one would fight with it
    if "__AVX__" in macros:
        command.append(f"-mprefer-vector-width={512 if '__AVX512F__' in macros else 256}")
    headers = [x.read_text("utf-8") for x in sorted(_HERE.glob("*.h"))]
    return command, "\n".join([*command, *sorted(macros.splitlines()), *headers])


def _run(command: list[str], source: str) -> str:
    try:
        return subprocess.check_output(command, input=source, stderr=subprocess.PIPE, text=True)
    except OSError:
        raise Unfusable(f"there is no C++ compiler called {command[0]}") from None
    except subprocess.CalledProcessError as error:
        raise Unfusable(f"the C++ compiler failed with {error.stderr:.300}") from None
