"""Count the kernels, copies and waits of a training step, on the tests' simulated device."""

import importlib
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import sst
import torch
from sst_data import SST_WORDS, random_trees
from sst_model import Cells
from torch.utils._pytree import tree_map
from zoo import BRANCHING
from zoo_models import ZOO

import treefold as td

sys.path.append(str(Path(__file__).parents[1] / "tests/devices"))
sim = importlib.import_module("simdevice")


def counted(step: Callable[[], Any]) -> str:
    step()
    with sim.counting() as counts:
        step()
    return " / ".join(str(counts.total_of(kind)) for kind in ("kernel", "h2d", "sync"))


def train(model: Any, batch: Any) -> None:
    model(batch).sum().backward()


def main() -> None:
    rows = [["kernels / copies / waits", "by hand", "treefold"]]
    cells = Cells(SST_WORDS, 4, 2).to("cuda")
    for size in (25, 256):
        trees, row = random.Random(0).sample(random_trees(500), size), [f"TreeLSTM, {size}"]
        for contender in (sst.CONTENDERS[name](cells) for name in ("hand", "treefold-raw")):
            row.append(counted(partial(contender.step, list(map(contender.prepare, trees)))))
        rows.append(row)
    for name in [name for name in ZOO if name not in BRANCHING]:
        module, batch = ZOO[name](64, 0)
        batch, ways = tree_map(lambda x: x.to("cuda"), batch), [module.to("cuda").by_hand]
        ways.append(td.autobatch(td.traced(module)))
        with torch.device("cuda"):
            rows.append([name, *[counted(partial(train, way, batch)) for way in ways]])
    print(harness.table(rows))


if __name__ == "__main__":
    main()
