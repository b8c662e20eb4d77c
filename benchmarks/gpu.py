"""Run the device tests, then the zoo, the field and the TreeLSTM on CUDA. `make gpu` calls this.

Arguments go on to `sst.py`. Nothing is installed, so that it works with the torch that is there.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parent.parent
NEEDS = ["cloudpickle", "greenlet", "numpy", "safetensors"]
LIBRARIES = {"wav2vec2": "transformers", "hf_constrained": "transformers"}
LIBRARIES |= {"pyg": "torch_geometric", "hungarian": "scipy"}
"""The programs of `field.py` that need more than torch."""


def has_gpu() -> bool:
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def passes(seconds: int, *arguments: str | Path) -> bool:
    try:
        return not subprocess.run([sys.executable, "-u", *arguments], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print(f"Stopped after {seconds} s", flush=True)
        return False


def main() -> None:
    if not has_gpu():
        sys.exit(f"No GPU: {sys.executable} has no torch that sees a CUDA device. Nothing was run.")
    if missing := [name for name in NEEDS if find_spec(name) is None]:
        sys.exit(f"First run: {sys.executable} -m pip install {' '.join(missing)}")
    from field import PROGRAMS

    programs = [x for x in PROGRAMS if find_spec(LIBRARIES.get(x, "torch"))]
    here, on_gpu = ROOT / "benchmarks", ("--device", "cuda")
    trees = "--trees", "1000", "--contenders", "loop", "wrapped", "marked", "weaves", *sys.argv[1:]
    tests = "-m", "pytest", "-q", *on_gpu, "--seeds", "10", ROOT / "tests/devices"
    if not (has_pytest := find_spec("pytest")):
        print("The tests are left out, since pytest is not installed.", flush=True)
    # The figures are wanted even if a test fails. The limits add up to under ten minutes.
    outcomes = [
        not has_pytest or passes(190, *tests),
        passes(120, here / "zoo.py", *on_gpu, "--steps", "5"),
        passes(190, here / "field.py", *programs, *on_gpu, "--steps", "3"),
        passes(80, here / "sst.py", *on_gpu, *trees),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
