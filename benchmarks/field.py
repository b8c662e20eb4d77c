"""Time programs from many fields against the loop, with only `td.autobatch` around them.

Each is written for one example, as its users write it, and runs on one thread on fresh batches.
A program counts only if it agrees with the loop; one that fails counts as a tenth of the loop's
speed. "first batch" is treefold's time less the loop's. The first program also pays for what a
process does once, so name one program to see its cost from a cold start.
"""

import argparse
import random
import statistics
import warnings
from collections.abc import Sequence

import against_loop
import torch
from against_loop import Program, Speed
from field_programs import PROGRAMS
from sst import positive

WARM_UP, FAILED_GAIN = 4, 0.1


def build(name: str) -> Program:
    random.seed(0)
    torch.manual_seed(0)
    return PROGRAMS[name]()


def require_agreement(name: str, size: int, turns: int = 2) -> None:
    """Compare results and gradients with the loop's in float64, where rounding flips no branch."""
    torch.set_default_dtype(torch.float64)
    try:
        _, outcomes = against_loop.take_turns(build(name), size, turns)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(outcomes["treefold"], outcomes["loop"], rtol=1e-5, atol=1e-6)


def measure(name: str, size: int, steps: int) -> Speed:
    times, _ = against_loop.take_turns(build(name), size, WARM_UP + steps)
    # The check comes second, or it would warm caches for the first batch.
    require_agreement(name, size)
    return Speed.of(times, WARM_UP)


def summary(gains: dict[str, float]) -> str:
    worst = min(gains, key=gains.__getitem__)
    return (
        f"geometric mean {statistics.geometric_mean(gains.values()):.2f}x the loop;"
        f" {sum(gain > 1 for gain in gains.values())} of {len(gains)} faster;"
        f" worst {worst} {gains[worst]:.2f}x"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(PROGRAMS)} (default: all)")
    add("--batch-size", type=positive, default=64, help="(default: 64)")
    add("--steps", type=positive, default=5, help=f"timed after {WARM_UP} others (default: 5)")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    gains = {}
    for name in options.names or PROGRAMS:
        try:
            with warnings.catch_warnings(action="ignore"):
                speed = measure(name, options.batch_size, options.steps)
            gains[name], line = speed.gain, str(speed)
        except Exception as error:
            gains[name], line = FAILED_GAIN, f"FAILS: {error!r:.150}"
        print(f"{name:16}{line}", flush=True)
    print(summary(gains))


if __name__ == "__main__":
    main()
