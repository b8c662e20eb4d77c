"""Count the kernels and waits of a training step, on the tests' simulated device."""

# ruff: noqa: E402
import importlib
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/devices"))
importlib.import_module("simdevice")  # which must come before torch

import harness
import simdevice as sim
import sst
import torch
import zoo
from sst_data import SST_WORDS, random_trees
from sst_model import Cells


def counted(step: Callable[[], object]) -> list[int]:
    for _ in range(3):  # the first batches trace, and try lockstep
        with sim.counting() as counts:
            step()
    return [counts.total_of(kind) for kind in ("kernel", "sync")]


def main() -> None:
    found, device = {}, torch.device("cuda")
    cells = Cells(SST_WORDS, 4, 2).to(device)
    trees = random.Random(0).sample(random_trees(500), 25)
    found["TreeLSTM"] = [
        counted(partial(x.step, list(map(x.prepare, trees))))
        for x in (sst.CONTENDERS[name](cells) for name in ("hand", "wrapped"))
    ]
    for name, make in zoo.ZOO.items():
        model, batch = make(64, 0)
        ways, batch = zoo.contenders(model.to(device)), harness.moved(batch, device)
        with device:
            found[name] = [counted(partial(ways[x].step, batch)) for x in ("by_hand", "wrapped")]
    rows = [["", "Kernels by hand", "treefold", "Waits by hand", "treefold"]]
    for name, (by_hand, ours) in found.items():
        rows.append([name, *map(str, [by_hand[0], ours[0], by_hand[1], ours[1]])])
    print(harness.table(rows))


if __name__ == "__main__":
    main()
