"""Random programs, and what they should give. Nothing here imports treefold.

A program is a batch of examples. An example is data: statements, each of which adds to a list of
values, and a result that refers to those. A `Machine` interprets one example, through treefold or
through `Loop`. To cover something new, add a statement with a `run` method, and a rule for it.
"""

import math
import random
from collections import Counter, namedtuple
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

SHORT, LONG, SINGLE = ((2,), torch.float64), ((3,), torch.float64), ((3,), torch.float32)
SCALAR, MATRIX = ((), torch.float64), ((2, 3), torch.float64)
INDEX, FLAG = ((), torch.int64), ((), torch.bool)
FLOATS = [SHORT, LONG, SINGLE, SCALAR, MATRIX]

Pair = namedtuple("Pair", "first second")


@dataclass
class Gated:
    value: Any
    gate: Any


def mapped(function, x):
    if isinstance(x, Gated):
        return Gated(**mapped(function, vars(x)))
    if isinstance(x, dict):
        return {key: mapped(function, item) for key, item in x.items()}
    if type(x) in (tuple, list, Pair):
        return getattr(x, "_make", type(x))(mapped(function, item) for item in x)
    return function(x)


def flat(x):
    found = []
    mapped(found.append, x)
    return found


def tensor(x):
    return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


class Loop:
    """The oracle: the part of treefold's interface that a machine uses, one call at a time."""

    class shared(NamedTuple):
        value: Any

    @staticmethod
    def batched(function):
        def row(x):
            if isinstance(x, Loop.shared):
                return x.value
            if getattr(x, "is_list", False):
                return OneList(x)
            return x if isinstance(x, str) else tensor(x)[None]

        def result(x):
            return Loop.ragged(x.values, x.values.sum(0)) if isinstance(x, OneList) else x[0]

        def call(*args):
            args = [Loop.ragged(x, x[0]) if type(x) is list else x for x in args]
            return mapped(result, function(*mapped(row, args)))

        return call

    @staticmethod
    def ragged(items, like):
        members = (
            torch.stack([*map(tensor, items)]) if len(items) else tensor(like).detach()[None][:0]
        )
        members.is_list = True
        return members

    @staticmethod
    def fork(function, items):
        return [function(x) for x in items]


class OneList(NamedTuple):
    """A `Ragged` of one group."""

    values: Tensor

    def sum(self):
        return self.values.sum(0, keepdim=True)

    def softmax(self):
        return OneList(self.values.softmax(0))

    def expand(self, x):
        return x.expand(len(self.values), *x.shape[1:])

    def with_values(self, values):
        return OneList(values)


class Machine(nn.Module):
    """Machines with one seed have the same weights, whichever library runs them."""

    def __init__(self, library, seed, device="cpu"):
        super().__init__()
        torch.manual_seed(seed)
        self.library = library
        self.table = nn.Embedding(5, 3, padding_idx=0, sparse=seed % 2 == 0).double()
        self.cell = nn.Linear(6, 3).double()
        self.heads = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 3, bias=False)]).double()
        self.low = nn.Linear(3, 3)
        self.start, self.first, self.second, self.scale = (
            nn.Parameter(torch.randn(shape).double()) for shape in [3, (2, 3), (2, 3), ()]
        )
        self.register_buffer("fixed", torch.randn(2, 3).double())
        self.unregistered = [
            torch.randn(shape).double().to(device).requires_grad_() for shape in [(3, 3), 3, 3, 3]
        ]
        hidden = self.unregistered[0]
        self.to(device)
        operations = {
            "embed": self.table,
            "join": lambda a, b: self.cell(torch.cat([a, b], -1)).tanh(),
            "split": lambda x: Pair(self.heads[0](x).tanh(), self.heads[1](x).sin()),
            "closure": lambda x: (x @ hidden).tanh(),
            "project": lambda x, matrix: (x @ matrix).tanh(),
            "activate": lambda x, name: getattr(x, name)() * self.scale.tanh(),
            "gate": lambda x: {"y": (x.value.movedim(0, -1) * x.gate.cos()).movedim(-1, 0)},
            "outer": lambda xs: xs[0][:, :, None].tanh() * xs[1][:, None].tanh(),
            "rows": lambda x: self.heads[1](x).tanh().mean(1),
            "root": lambda x, k: ((x * self.scale).square().mean(1).add(1) * k).sqrt(),
            "lower": lambda x: self.low(x.float()).tanh(),
            "add": lambda a, b: a + b,
            "same": lambda x: x,
            "lift": lambda x: x.double(),
            "choose": lambda flag, a, b: torch.where(flag[:, None], a, b),
            "decide": lambda x: (x[:, 0].mul(3).add(0.37).long() % 5, x[:, 1] > 0.123),
            "pool": lambda xs, y: (self.heads[1](xs.sum()) + y).tanh(),
            "weigh": lambda xs, y: xs.with_values(xs.softmax().values * xs.expand(y)),
        }
        for name, function in operations.items():
            setattr(self, name, library.batched(function))

    def weights(self):
        named = dict(self.named_parameters(remove_duplicate=False))
        named.pop("embed.weight", None)
        return named | dict(enumerate(self.unregistered))

    def forward(self, example, outer=()):
        values = list(outer)
        for statement in example.statements:
            values += statement.run(self, values)
        return self.resolve(example.result, values)

    def resolve(self, template, values):
        return mapped(lambda x: x.get(self, values) if hasattr(x, "get") else x, template)


class Ref(NamedTuple):
    """A value that a statement made."""

    index: int

    def get(self, machine, values):
        return values[self.index]


class Weight(NamedTuple):
    name: str | int
    shared: bool = False

    def get(self, machine, values):
        name = self.name
        x = getattr(machine, name) if isinstance(name, str) else machine.unregistered[name]
        return machine.library.shared(x) if self.shared else x


class Call(NamedTuple):
    operation: str
    arguments: tuple
    variant: Any
    """What else keeps it out of a step with other calls to its operation."""
    grad: bool

    def run(self, machine, values):
        with torch.set_grad_enabled(self.grad and torch.is_grad_enabled()):
            return flat(getattr(machine, self.operation)(*machine.resolve(self.arguments, values)))


class Example(NamedTuple):
    statements: list
    result: Any
    makers: list
    """The statement that makes each value."""


class Draft:
    """An example that is being drawn."""

    def __init__(self, rng, features, rules):
        self.rng, self.features, self.rules = rng, features, rules
        self.statements, self.makers, self.unused = [], [], {}

    def call(self, operation, arguments, results, variant=None):
        self.add(Call(operation, arguments, variant, self.grad()), results)

    def grad(self):
        return "no_grad" not in self.features or self.rng.random() < 0.85

    def add(self, statement, results):
        for type in results:
            self.unused.setdefault(type, []).append(Ref(len(self.makers)))
            self.makers.append(len(self.statements))
        self.statements.append(statement)

    def fill(self, statements):
        for _ in range(statements):
            self.rng.choice(self.rules)(self)

    def value(self, type):
        found = self.unused.get(type)
        if not found or self.rng.random() < 0.1:
            return self.constant(type)
        index = max(len(found) - 1 - int(self.rng.expovariate(0.7)), 0)
        return found[index] if "dag" in self.features else found.pop(index)

    def constant(self, type):
        rng, (shape, dtype) = self.rng, type
        if type in (INDEX, FLAG):
            number = rng.randrange(5) if type == INDEX else rng.random() < 0.5
            return rng.choice([number, np.array(number)[()], torch.tensor(number)])
        array = np.array([rng.gauss(0, 1) for _ in range(math.prod(shape))]).reshape(shape)
        choices = [torch.tensor(array, dtype=dtype)]
        if dtype == torch.float64:
            choices.append(array if shape else float(array))
        if "weights" in self.features:
            names = {LONG: ["start"], MATRIX: ["first", "fixed"], SCALAR: ["scale"]}
            choices += map(Weight, names.get(type, []))
        if "inputs" in self.features and type == LONG:
            choices += map(Weight, [1, 2, 3])
        return rng.choice(choices)


def plain(operation, arguments, results):
    return lambda draft: draft.call(operation, tuple(map(draft.value, arguments)), results)


def project(draft):
    name = draft.rng.choice(["first", "second", "fixed"])
    draft.call("project", (draft.value(SHORT), Weight(name, shared=True)), [LONG], name)


def activate(draft):
    type, name = draft.rng.choice(FLOATS[:2] + FLOATS[3:]), draft.rng.choice(["sin", "tanh"])
    draft.call("activate", (draft.value(type), name), [type], (type, name))


def gate(draft):
    type = draft.rng.choice([SHORT, LONG, MATRIX])
    draft.call("gate", (Gated(draft.value(type), draft.value(SCALAR)),), [type], type)


def outer(draft):
    draft.call("outer", ((draft.value(SHORT), draft.value(LONG)),), [MATRIX])


def root(draft):
    """A square root. One of zero has no derivative, and is discarded."""
    zero = draft.rng.random() < 0.4
    draft.call("root", (draft.value(LONG), 0.0 if zero else 0.5), [None if zero else SCALAR])


RULES = {
    "embed": plain("embed", [INDEX], [LONG]),
    "join": plain("join", [LONG, LONG], [LONG]),
    "split": plain("split", [LONG], [SHORT, LONG]),
    "add": plain("add", [LONG, LONG], [LONG]),
    "same": plain("same", [LONG], [LONG]),
    "closure": plain("closure", [LONG], [LONG]),
    "rows": plain("rows", [MATRIX], [LONG]),
    "lower": plain("lower", [LONG], [SINGLE]),
    "lift": plain("lift", [SINGLE], [LONG]),
    "choose": plain("choose", [FLAG, LONG, LONG], [LONG]),
    "decide": plain("decide", [LONG], [INDEX, FLAG]),
    **{rule.__name__: rule for rule in [project, activate, gate, outer, root]},
}


class Program(NamedTuple):
    examples: list
    features: set


def draw(seed, weavable=False, more_rules=None):
    """Each program has only some of the features, so that those meet often."""
    rng = random.Random(seed)
    odds = {"dag": 0.6, "weights": 0.5, "inputs": 0 if weavable else 0.5, "no_grad": 0.15}
    rules = dict(rng.sample(sorted(RULES.items()), rng.randint(2, 9)))
    if more_rules:
        rules |= dict(rng.sample(sorted(more_rules.items()), rng.randint(1, len(more_rules))))
    features = {name for name, chance in odds.items() if rng.random() < chance} | set(rules)
    root_type, member_type = rng.choice([LONG, LONG, *FLOATS, INDEX]), rng.choice(FLOATS)

    def example():
        draft = Draft(rng, features, list(rules.values()))
        draft.fill(rng.choice([0, 1, 5, 10, 25]))

        def output(type):  # an array or number in a result is tested apart
            x = draft.value(type)
            return x if isinstance(x, Ref | Weight) else tensor(x)

        result = {
            "root": output(root_type),
            "pairs": [Pair(output(LONG), output(member_type)) for _ in range(rng.randrange(3))],
            "lists": [[output(LONG)] * rng.randrange(3) for _ in range(rng.randrange(3))],
        }
        return Example(draft.statements, result, draft.makers)

    return Program([example() for _ in range(rng.randint(1, 6))], features)


def expected_steps(examples, max_rows=None):
    """How often each (operation, rows) would run in order of depth.

    Calls of a kind share a step unless one must wait for another within a cycle of kinds. Calls
    that reach no output are a kind of their own.
    """
    kinds, sources = {}, {}
    for e, example in enumerate(examples):

        def makers(template, e=e, example=example):
            return {(e, example.makers[x.index]) for x in flat(template) if isinstance(x, Ref)}

        live = makers(example.result)
        for s, call in reversed(list(enumerate(example.statements))):
            sources[e, s] = makers(call.arguments)
            kinds[e, s] = call.operation, call.variant, call.grad, (e, s) in live
            if (e, s) in live:
                live |= sources[e, s]

    needs = {kind: set() for kind in kinds.values()}
    for call, kind in kinds.items():
        needs[kind] |= {kinds[source] for source in sources[call]}
    for middle in needs:
        for needed in needs.values():
            if middle in needed:
                needed |= needs[middle]

    depths = {}
    for call in sorted(kinds):
        in_cycle = [source for source in sources[call] if kinds[call] in needs[kinds[source]]]
        depths[call] = max((depths[source] + 1 for source in in_cycle), default=0)
    steps = Counter()
    for (kind, _), rows in Counter((kinds[call], depths[call]) for call in kinds).items():
        cap = max_rows or rows
        steps.update((kind[0], min(cap, rows - start)) for start in range(0, rows, cap))
    return steps
