"""Time forward and backward through one long chain of a narrow layer, where nothing batches.

All the time is then the host's cost for each step. Nothing is timed until all agree with the loop.
"""

import argparse
import time
from collections.abc import Callable, Sequence

import harness
import torch
from harness import Batch, Contender
from sst import positive
from torch import Tensor, nn

import treefold as td

WIDTH = 8


def unroll(cell: Callable[[Tensor], Tensor], h: Tensor, length: int) -> Tensor:
    for _ in range(length):
        h = cell(h)
    return h


def loop(layer: nn.Linear) -> Contender:
    def cell(h: Tensor) -> Tensor:
        return layer(h).tanh()

    return harness.torch_contender(layer, lambda x: unroll(cell, torch.ones(1, WIDTH), *x).sum())


def treefold(layer: nn.Linear, *, woven: bool, fuse: bool = False) -> Contender:
    cell = td.batched(lambda h: layer(h).tanh())
    model = td.autobatch(lambda length: unroll(cell, torch.ones(WIDTH), length), fuse=fuse)
    options = {"prepare": model.weave} if woven else {}
    return harness.torch_contender(layer, lambda batch: model(batch).sum(), **options)


def dynet(layer: nn.Linear) -> Contender:
    """Without its autobatching, which has nothing to find here and would only cost."""
    harness.require("dynet")
    import dynet as dy

    collection = dy.ParameterCollection()
    own = {name: collection.add_parameters(tuple(x.shape)) for name, x in layer.named_parameters()}
    for name, x in layer.state_dict().items():
        own[name].set_value(x.numpy())

    def cell(h: Tensor) -> Tensor:
        return dy.tanh(dy.affine_transform([own["bias"], own["weight"], h]))

    def step(batch: Batch) -> float:
        dy.renew_cg()
        total = dy.sum_elems(unroll(cell, dy.ones(WIDTH), *batch))
        value = total.value()
        total.backward()
        return value

    return Contender(
        step,
        lambda: {name: torch.tensor(x.grad_as_array()) for name, x in own.items()},
        lambda: dy.SimpleSGDTrainer(collection, learning_rate=0.0).update(),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=positive, default=20_000, help="(default: 20,000)")
    parser.add_argument("--steps", type=positive, default=5, help="(default: 5)")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.Linear(WIDTH, WIDTH)
    contenders = {
        "loop": loop(layer),
        "treefold-raw": treefold(layer, woven=False),
        "treefold-weaves": treefold(layer, woven=True),
        "treefold-fused": treefold(layer, woven=True, fuse=True),
    }
    try:
        contenders["dynet"] = dynet(layer)
    except harness.MissingPeer as error:
        print(error)
    harness.check_agreement(contenders, "loop", [options.length])
    batches = [[options.length]] * (options.steps + 1)
    print(harness.time_table(harness.take_turns(contenders, batches, 1, time.thread_time), "loop"))


if __name__ == "__main__":
    main()
