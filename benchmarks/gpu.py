"""Run the device tests, then the treebank benchmark on CUDA at two widths. `make gpu` calls this.

Arguments go on to `sst.py`. Nothing is installed, so that it works with the torch that is there.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parent.parent
NEEDS = ["cloudpickle", "greenlet", "numpy", "pytest", "safetensors"]
SECONDS = 180  # for each of the three parts, so that all end within ten minutes


def has_gpu() -> bool:
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def passes(*arguments: str | Path) -> bool:
    try:
        return not subprocess.run([sys.executable, "-u", *arguments], timeout=SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"Stopped after {SECONDS} s", flush=True)
        return False


def main() -> None:
    if not has_gpu():
        sys.exit(f"No GPU: {sys.executable} has no torch that sees a CUDA device. Nothing was run.")
    if missing := [name for name in NEEDS if find_spec(name) is None]:
        sys.exit(f"First run: {sys.executable} -m pip install {' '.join(missing)}")
    sst = [ROOT / "benchmarks/sst.py", "--device", "cuda", "--trees", "2000", *sys.argv[1:]]
    # The figures are wanted even if a test fails.
    outcomes = [
        passes("-m", "pytest", "-q", "--device", "cuda", "--seeds", "15", ROOT / "tests/devices"),
        passes(*sst),
        passes(*sst, "--hidden", "8"),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
