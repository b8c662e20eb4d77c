"""Compile C++ for this processor, and keep the library on disk under a hash of all that went in."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from treefold._compile.errors import Unfusable
from treefold._files import write_atomically

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-march=native", "-fwrapv", "-ffp-contract=fast"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-w"]
# Linux's OpenMP is the one that torch has loaded. Apple's compiler has none.
_FLAGS += ["-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"]


def load(source: str, name: str) -> ctypes.CDLL:
    """Load the library for this source. A cache miss compiles it, and tells the user its `name`."""
    command, identity = _compiler(os.environ.get("CXX", "c++"))
    folder, key = _folder(), _digest((identity + source).encode())
    # Loading a damaged library can kill the process, so a file's name has the hash of its contents.
    for path in folder.glob(f"{key}-*.so"):
        with suppress(OSError):
            if path.name == f"{key}-{_digest(path.read_bytes())}.so":
                return ctypes.CDLL(str(path))
            path.unlink()
    print(f"treefold: compiling {name}, once for this machine", file=sys.stderr)
    with tempfile.TemporaryDirectory() as drafts:
        draft = Path(drafts, "library.so")
        _run([*command, f"-I{_HERE}", "-x", "c++", "-", "-o", str(draft)], source)
        library = draft.read_bytes()
    path = folder / f"{key}-{_digest(library)}.so"
    write_atomically(path, library)
    return ctypes.CDLL(str(path))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def runtime() -> ctypes.CDLL:
    library = load((_HERE / "runtime.cpp").read_text("utf-8"), "its runtime")
    for function in (library.forward, library.backward):
        function.argtypes, function.restype = [ctypes.c_int64] * 3, ctypes.c_int64
    library.pack_weight.argtypes = [ctypes.c_int64] * 7
    return library


@functools.cache
def kernels() -> ctypes.CDLL:
    """Load the kernels for sizes that vary."""
    sources = [(_HERE / name).read_text("utf-8") for name in ("pairs.cpp", "recurrent.cpp")]
    library = load("\n".join(sources), "its kernels for sizes that vary")
    library.products.argtypes = library.recur.argtypes = [ctypes.c_int64]
    library.attention.argtypes = [ctypes.c_int64, ctypes.c_double, ctypes.c_int64, ctypes.c_int64]
    return library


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
