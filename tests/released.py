"""The models behind the files in `promises/<commit>/`. Pickles name them, so they must not move.

`python tests/released.py FOLDER` writes those files with the treefold that it finds. It also writes
`reader-weaves.safetensors`, which `promises/` keeps as its weave file of version 3.
"""

import dataclasses
import enum
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import treefold as td
import treefold.graph as tf
from treefold import loom

TREES = [(1, (2, 0)), 2, ((0, 0), (1, 2))]
SENTENCES = [["a", "b"], ["c"], ["b", "the", "a"]]
NUMBER = loom.TypeShape("float32", ())


class Side(enum.Enum):
    LEFT = 1


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Summary:
    root: Any
    nodes: Any


@td.batched
def blend(pair, scale, *, how):
    return {"mixed": getattr(torch, how)(pair.first * scale + pair.second), "unused": None}


class Everything(nn.Module):
    """Uses each thing that a weave can hold."""

    def __init__(self):
        super().__init__()
        self.embed = td.batched(nn.Embedding(3, 2))
        self.cell = td.batched(td.nn.BinaryTreeLSTM(2, 2), name="the cell")
        self.relu, self.product = td.batched(nn.ReLU(inplace=True)), td.batched(torch.mul)
        self.head, self.start = nn.Linear(2, 2), nn.Parameter(torch.randn(2))
        self.register_buffer("offset", torch.randn(2))

    @td.batched
    def weigh(self, nodes, nested):
        inner = nested.with_values(nested.values.sum()).sum()
        return nodes.with_values(nodes.softmax().values * nodes.expand(inner))

    def encode(self, tree, nodes):
        if isinstance(tree, int):
            state = self.cell(self.embed(tree))
        else:
            state = self.cell(*(self.encode(child, nodes) for child in tree))
        nodes.append(state[0])
        return state

    def forward(self, tree):
        h, c = self.encode(tree, nodes := [])
        h = blend(Pair(h, self.start * 2), td.shared(0.5), how="tanh")["mixed"]
        h = self.product(h, np.array([1.0, 2.0])) + self.product(c, td.shared(self.offset))
        self.relu(h)
        h += self.head(torch.cat([h[None], c[None]]))[..., 0:2].chunk(2)[1][0] * torch.ones(2)
        with torch.no_grad():
            size = F.normalize(c, dim=0).to(torch.float64).sum().float()
        h = (h @ self.head.weight.t()) * size * (2 if self.training else 3)
        weighed = self.weigh(td.ragged(nodes), [nodes, nodes[:1]])
        return {"summary": Summary(h, nodes), "weighed": weighed, "plain": (len(nodes), Side.LEFT)}


def in_blocks(layers, **options):
    subtree = td.ForwardDeclaration()
    leaf = td.AllOf(td.Scalar("int64") >> layers[0], td.OneHot(3)) >> td.Concat() >> layers[1]
    start = td.Void() >> td.FromTensor(nn.Parameter(torch.randn(2)))
    join = td.AllOf(td.Map(subtree()) >> td.Sum(), start) >> td.Concat() >> layers[2]
    subtree.resolve_to(tree := td.OneOf(type, {int: leaf, tuple: join}))
    return td.Compiler.create(tree >> td.AllOf(td.Identity(), td.Metric("root")), **options)


def torch_layers():
    return nn.Embedding(3, 2), nn.Linear(5, 2), nn.Linear(4, 2)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = td.Scalar("int64") >> nn.Embedding(3, 2)

    def forward(self, tree):
        return self.block(tree) if isinstance(tree, int) else sum(map(self, tree))


class Reader(nn.Module):
    """Reads several kinds of Python state, of which a weave file of version 3 keeps checksums."""

    def __init__(self):
        super().__init__()
        self.embed, self.activation = nn.Embedding(5, 2), nn.Tanh()
        self.temperature, self.counts, self.stop_words = 2.0, np.array([1.0, 3.0]), {"the", "of"}
        self.vocabulary, self.bonus = {}, 1.0

    def forward(self, words):
        words = [word for word in words if word not in self.stop_words]
        ids = [self.vocabulary.setdefault(word, len(self.vocabulary)) for word in words]
        h = self.activation(self.embed(torch.tensor(ids)).sum(0)) / self.temperature
        return h * float(self.counts.sum()) + (self.bonus if len(words) == 1 else 0.0)


class Traced(nn.Module):
    """Has traced parts of each sort, sizes that differ, and a wrapper around its own method."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(3, 2), td.traced(nn.Softmax(0), name="attend")
        self.mix, self.wrappers = td.traced(self.mixed), [td.autobatch(self.lookup, max_examples=2)]
        self.scale = nn.Parameter(torch.randn(2))

    def lookup(self, word):
        return self.embed(torch.tensor(word))

    def mixed(self, rows, power):
        return (rows * self.scale).cumsum(0) ** power / len(rows)

    def forward(self, tree):
        words = [int(x) for x in str(tree) if x.isdigit()]
        rows = self.mix(self.attend(self.embed(torch.tensor(words * 2))), 2)
        return td.ragged(rows), torch.stack(list(rows.unbind())).sum(0)


class Exp(loom.LoomOp):
    def __init__(self):
        super().__init__([NUMBER], [NUMBER])

    def instantiate_batch(self, inputs):
        return [tf.exp(*inputs)]


MODELS = {
    "plain": lambda: td.autobatch(Everything(), max_rows=50),
    "method": lambda: td.autobatch(Everything().forward, stack=False, device="cpu"),
    "blocks": lambda: in_blocks(torch_layers()),
    "holder": lambda: td.autobatch(Holder(), fuse=True),
    "layers": lambda: in_blocks([td.Embedding(3, 2), td.FC(2, tf.tanh), td.FC(2, None)]),
}
if hasattr(td, "traced"):
    MODELS["traced"] = lambda: td.autobatch(Traced())


def tensors_in(x):
    if isinstance(x, torch.Tensor):
        return [x]
    x = vars(x) if dataclasses.is_dataclass(x) else x
    x = [value for key, value in x.items() if key[0] != "_"] if isinstance(x, dict) else x
    return [y for item in x for y in tensors_in(item)] if isinstance(x, list | tuple) else []


def outcome(model, batch):
    """The tensors in the result, then the weights' gradients."""
    results = tensors_in(model(batch))
    loss = sum((x * torch.arange(x.numel()).cos().view_as(x)).sum() for x in results)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


def write(folder):
    torch.manual_seed(0)
    for name, make in MODELS.items():
        model = make()
        expected = {"state": model.state_dict(), "outcome": outcome(model, TREES)}
        torch.save(expected, folder / f"{name}.pth")
        pickler = cloudpickle if name == "layers" else pickle
        (folder / f"{name}-model.pickle").write_bytes(pickler.dumps(model))
        weaves = [model.weave(tree) for tree in TREES]
        td.save_weaves(weaves, folder / f"{name}-weaves.safetensors")
        schedule = model.collate(TREES)
        model.double()(weaves)  # which leaves a converted copy in each
        (folder / f"{name}-weaves.pickle").write_bytes(pickle.dumps((weaves, schedule)))

    reader = td.autobatch(Reader())
    td.save_weaves(map(reader.weave, SENTENCES), folder / "reader-weaves.safetensors")

    weaver = loom.Loom(named_ops={"exp": Exp()}).make_weaver()
    weaver.add_output(weaver.exp(weaver(np.float32(0))))
    others = {
        "weaver": weaver.serialize(),
        "sampler": td.BalancedSampler([9, 8, 1, 2], 2, shuffle=False),
        "ragged": td.Ragged(torch.arange(3.0), torch.tensor([0, 1, 3])),
        "shared": td.shared(0.5),
        "operation": blend,
        "collate": td.autobatch(td.batched(torch.neg)).collate,
        "functions": [getattr(td, x) for x in td.__all__ if x[0].islower() and x != "nn"],
        "classes": [getattr(td, x) for x in td.__all__ if x[0].isupper()],
        "each": td.each([1, 2]),
    }
    (folder / "others.pickle").write_bytes(pickle.dumps(others))


if __name__ == "__main__":
    import released

    released.write(Path(sys.argv[1]))
