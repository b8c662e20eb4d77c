"""Time programs from many fields against the loop, with only `td.autobatch` around them.

Each is written for one example, as its users write it, and runs on fresh batches with random
weights. A program counts only if it agrees with the loop; one that fails counts as a tenth of the
loop's speed. The first program also pays for what a process does once.
"""

import argparse
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence

import against_loop
import field_perception as perception
import field_science as science
import field_search as search
import harness
import torch
from against_loop import Program, Speed
from harness import positive

WARM_UP, FAILED_GAIN = 4, 0.1
PROGRAMS: dict[str, Callable[[], Program]] = {
    make.__name__: make
    for make in (
        perception.wav2vec2,
        perception.spectrogram,
        perception.tts,
        perception.ctc,
        perception.hungarian,
        perception.images,
        perception.gradient_norms,
        science.fire,
        science.lbfgs,
        science.forces,
        science.own_ode,
        science.pyg,
        science.sinkhorn,
        science.gp,
        search.hf_constrained,
        search.rnnt,
        search.viterbi,
        search.mcts,
        search.episode,
    )
}


def build(name: str) -> Program:
    random.seed(0)
    torch.manual_seed(0)
    return PROGRAMS[name]()


def require_agreement(
    name: str, size: int, turns: int = 2, device: torch.device = harness.HOST
) -> None:
    """Compare results and gradients with the loop's in float64, where rounding flips no branch."""
    torch.set_default_dtype(torch.float64)
    try:
        program = build(name).on(device)
        batches = program.batches(size, turns)
        with harness.on_device(device):
            outcomes = against_loop.outcomes(program, batches)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(outcomes["treefold"], outcomes["loop"], rtol=1e-5, atol=1e-6)


def measure(name: str, size: int, steps: int, device: torch.device) -> Speed:
    found = against_loop.speed(build(name).on(device), size, WARM_UP, steps, device)
    # The check comes second, or it would warm caches for the first batch.
    require_agreement(name, size, 2, device)
    return found


def main(argv: Sequence[str] | None = None) -> int:
    """Print the table, and return how many programs have failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(PROGRAMS)} (default: all)")
    add("--batch-size", type=positive, default=64, help="(default: 64)")
    add("--steps", type=positive, default=5, help=f"timed after {WARM_UP} others (default: 5)")
    harness.add_machine_options(parser)
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)
    rows, gains = [against_loop.HEADER], []
    for name in options.names or PROGRAMS:
        try:
            with warnings.catch_warnings(action="ignore"):
                speed = measure(name, options.batch_size, options.steps, options.device)
            rows.append([name, *speed.cells()])
            print(*rows[-1], file=sys.stderr)  # in case it is cut short
            gains.append((speed.gain, speed.without_onednn))
        except Exception as error:
            print(f"{name} fails: {error!r:.300}", flush=True)
            rows.append([name, "fails", "", "", "", ""])
            gains.append((FAILED_GAIN, FAILED_GAIN))
    means = [f"{statistics.geometric_mean(x):.2f}x" for x in zip(*gains, strict=True)]
    print(harness.table([*rows, ["Geometric mean", "", "", *means, ""]]))
    return sum(row[1] == "fails" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
