"""Show that self-play keeps flat memory over a million network calls in one `autobatch` call.

The games are those of examples/self_play.py. Each returns only its length, so that the results do
not grow. Memory is the process's resident size, as Linux reports it.
"""

import argparse
import mmap
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import treefold as td

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from self_play import GAMES_AT_ONCE, Player


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--calls", type=int, default=1_000_000, help=f"network calls to watch; {default}")
    add("--every", type=int, default=100_000, help=f"calls between samples; {default}")
    add("--games", type=int, default=GAMES_AT_ONCE, help=f"games in progress; {default}")
    args = parser.parse_args(argv)
    if min(args.every, args.games) < 1 or args.calls < args.every:
        parser.error("--every and --games must be at least 1, and --calls at least --every")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    player, began = Player(), time.perf_counter()
    calls, steps, samples = 0, 0, []

    def watch(_: nn.Module, __: object, output: tuple[Tensor, Tensor]) -> None:
        """Runs at each batched step, in which a row is a call."""
        nonlocal calls, steps
        calls, steps = calls + len(output[0]), steps + 1
        if (len(samples) + 1) * args.every <= min(calls, args.calls):
            samples.append(resident_mib())
            seconds = time.perf_counter() - began
            print(f"{calls:>9,} {samples[-1]:>13.1f} {seconds:>8.0f}", flush=True)

    def play(seed: int) -> int:
        return len(player.self_play(seed)) if calls < args.calls else 0

    # The number of games must be given in advance. One takes some 340 calls, so these are plenty.
    seeds = range(args.games + args.calls // 100)
    player.network.module.register_forward_hook(watch)
    print(f"    calls  resident MiB  seconds\n{0:>9} {resident_mib():>13.1f} {0:>8}")
    with torch.no_grad():
        lengths = td.autobatch(play, max_examples=args.games)(seeds)
    print(f"{lengths.count_nonzero():,} games, {calls:,} calls, {calls / steps:.0f} in a mean step")
    print(f"from the first sample in play to the last: {samples[-1] - samples[0]:+.1f} MiB")


if __name__ == "__main__":
    main()
