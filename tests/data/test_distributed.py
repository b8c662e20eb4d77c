"""Two ranks against one process. Run as a script, this file is one of the ranks."""

import os
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import treefold as td

RANKS = 2
TREES = [(1, (2, 3)), 4, ((0, 1), (2, 2)), (3, 3), 0, (4, (4, (1, 0))), 2, (0, 2), 1]
BATCHES = {  # by rank
    "all join": [TREES[:3], TREES[3:6]],
    "one never joins": [TREES[:3], [0, 2, 1]],
    "none joins": [[4, 4, 3], [0, 2, 1]],
}
FEEDS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "examples": lambda model, trees: trees,
    "weaves": lambda model, trees: [*map(model.weave, trees)],
    "schedule": lambda model, trees: model.collate(trees),
}


class Encoder(nn.Module):
    def __init__(self, sparse: bool = False) -> None:
        super().__init__()
        self.embed = td.batched(nn.Embedding(5, 3, sparse=sparse))
        self.join = td.batched(nn.Bilinear(3, 3, 3))

    def forward(self, tree: Any) -> Tensor:
        return self.embed(tree) if isinstance(tree, int) else self.join(*map(self, tree))


def blocks() -> nn.Module:
    subtree = td.ForwardDeclaration()
    join = (subtree(), subtree()) >> td.Concat() >> td.FC(3, activation=torch.tanh)
    cases = {True: td.Scalar("int32") >> td.Embedding(5, 3), False: join}
    subtree.resolve_to(tree := td.OneOf(lambda x: isinstance(x, int), cases))
    return td.Compiler.create(tree)


class Listing(Encoder):
    """Its result is a `Ragged`, in which DDP must find the tensor."""

    def forward(self, tree: Any) -> Any:
        if isinstance(tree, int):
            return [self.embed(tree)]
        left, right = map(self, tree)
        return [*left, *right, self.join(left[-1], right[-1])]


MODELS: dict[str, Callable[[], nn.Module]] = {
    "plain": lambda: td.autobatch(Encoder()),
    "sparse": lambda: td.autobatch(Encoder(sparse=True)),
    "ragged": lambda: td.autobatch(Listing()),
    "blocks": blocks,
}


def build(name: str, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return MODELS[name]()


def loss_of(model: nn.Module, batch: Any) -> Tensor:
    result = model(batch)
    return (result.sum() if isinstance(result, td.Ragged) else result).sin().mean()


def gradients(model: nn.Module, batch: Any) -> list[Tensor | None]:
    model.zero_grad()
    loss_of(model, batch).backward()
    return [None if p.grad is None else p.grad.to_dense().clone() for p in model.parameters()]


def train(name: str, epochs: int, seed: int = 0, resume: Path | None = None) -> dict[str, Any]:
    model, done = build(name, seed), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if resume:
        state = torch.load(resume, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]
    weaves = [*map(model.weave, TREES)]
    sampler = td.BalancedSampler(map(len, weaves), batch_size=2)
    loader = DataLoader(weaves, batch_sampler=sampler, collate_fn=model.collate)
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    for epoch in range(done, epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss_of(parallel, batch).backward()
            optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epochs}


def run_rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), RANKS)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60)
    )
    found: dict[tuple[str, ...], Any] = {}
    for name in MODELS:
        model = build(name, seed=rank)  # DDP must replace the second rank's weights
        parallel = DistributedDataParallel(model, find_unused_parameters=True)
        for feed, prepare in FEEDS.items():
            for case, batches in BATCHES.items():
                found[name, feed, case] = gradients(parallel, prepare(model, batches[rank]))
        found[name, "defaults"] = gradients(
            DistributedDataParallel(build(name)), BATCHES["all join"][rank]
        )
        torch.save(first := train(name, epochs=1), checkpoint := folder / f"checkpoint{rank}.pt")
        runs = first, train(name, epochs=3), train(name, epochs=3, seed=9, resume=checkpoint)
        found[name, "runs"] = [run["model"] for run in runs]
    torch.save(found, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory: pytest.TempPathFactory) -> list[dict[tuple[str, ...], Any]]:
    """What each rank found, from one launch for all the tests."""
    if not (distributed.is_available() and distributed.is_gloo_available()):
        pytest.skip("this build of torch has no gloo")
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, __file__, str(rank), str(folder)] for rank in range(RANKS))
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(RANKS)]


def joined_gradients(name: str, case: str) -> list[Tensor | None]:
    return gradients(build(name), [tree for batch in BATCHES[case] for tree in batch])


@pytest.mark.parametrize("case", BATCHES)
@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_the_gradients_of_the_joined_batch(ranks, name, feed, case):
    expected = joined_gradients(name, case)
    assert any(gradient is None for gradient in expected) == (case == "none joins")
    for found in ranks:
        assert_close(found[name, feed, case], expected)


@pytest.mark.parametrize("name", MODELS)
def test_ddp_needs_no_option_if_every_rank_calls_every_operation(ranks, name):
    for found in ranks:
        assert_close(found[name, "defaults"], joined_gradients(name, "all join"))


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_continues_exactly(ranks, name):
    first, whole, _ = ranks[0][name, "runs"]
    assert not any(torch.equal(first[key], whole[key]) for key in whole)
    for found in ranks:
        assert_close(found[name, "runs"][2], whole, rtol=0, atol=0)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
