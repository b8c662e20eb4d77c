"""Random programs, as Python source, that loop, branch, recurse, keep lists and write in place.

Each has the vectors `a`, `b` and `c`, the matrix `x` whose length varies, the integer `k`, the
float `t`, the list `vs` and the dictionary `d`. It is given an environment,
and can reach two layers, a weight, a log and a memory.
"""

import random
import runpy
import textwrap

import numpy as np
import torch
from torch import nn

HEAD = """
import math
import numpy as np
import torch
import treefold as td

def build(one, two, weight, log):
    def refine(v, times, *, scale=0.5):
        for _ in range(times):
            v = two(v).tanh()
            if v.sum() > 0.5:
                return v * scale
        return v

    def push(items, v):
        items.append(one(v).sin())

    def halve(v):
        v *= 0.5
        return v.sum()

    @torch.no_grad()
    def settle(v):
        while v.abs().max() > 0.5:
            v = v * two(v).sigmoid()
        return v

    @torch.enable_grad()
    def slope(v, rows, times):
        v = v.detach().requires_grad_()
        total = (rows @ refine(v, times)).sin().sum()
        return torch.autograd.grad(total, v, create_graph=times > 0)[0]

    @torch.enable_grad()
    def by_weight(v):
        return torch.autograd.grad(one(v.detach()).sin().sum(), one.weight)[0].sum(0)

    def repeated(step, v, times):
        for _ in range(times):
            v = step(v)
        return v

    def split(v, depth):
        if depth > 2 or v[depth] > 0.3:
            return [v * 1]
        left = split(one(v).tanh(), depth + 1)
        right = split(two(v).sin(), depth + 1) if v.sum() < 0.5 else []
        return [*left, v + left[0], *right]

    def collect(v, depth, items):
        if depth and v[0] < 0.3:
            low, high = map(lambda u: collect(u.sin(), depth - 1, items), (one(v), two(v)))
            return low * high + len(items)
        if v[1] > 0.3:
            items.append(v * 2)
        return v * 1

    class Memory:
        def write(self, v):
            self.last, self.h = self.h, (self.h + two(v)).tanh()

        def read(self, v):
            return (self.h * v).sin()

    memory = Memory()
    memory.h = memory.last = torch.zeros(4, dtype=torch.float64)

    def example(x, k, t, world):
        a, b, c = one(x).mean(0), x[0] * 1, x.sum(0).tanh()
        vs, d = [a * 2], {"v": c * 1, "n": 0}
"""
RESULTS = ["a + b + c", "(a, k, t * b)", "torch.stack(vs).sum(0) + d['v']", "[a, *vs]", "x * c"]


class World:
    """An environment, which changes when it takes a step."""

    def __init__(self, place):
        self.state, self.steps = np.full(4, place), 0

    @property
    def is_over(self):
        return self.steps > 2

    def step(self, action):
        self.state, self.steps = np.sin(self.state + int(action) + np.arange(4)), self.steps + 1
        return self.state, self.is_over


class Shared:
    def __init__(self, log, memory):
        self.log, self.memory = log, memory

    def clear(self):
        self.log.clear()
        self.memory.h, self.memory.last = torch.zeros(2, 4, dtype=torch.float64)

    def contents(self):
        return self.log[:], self.memory.h.detach() * 1, self.memory.last.detach() * 1


class Writer:
    def __init__(self, seed):
        self.rng, self.counters = random.Random(seed), 0
        self.result, self.has_memory = self.rng.choice(RESULTS), self.rng.random() < 0.15

    def pick(self, *templates):
        """Choose a template, and fill each of its fields by the method of that name."""
        return self.rng.choice(templates).format_map(self)

    def __getitem__(self, name):
        return getattr(self, name)()

    def name(self):
        return self.rng.choice("abc")

    def atom(self):
        return self.pick(*["{name}"] * 5, "vs[-1]", "vs[k % len(vs)]", "d['v']", "x[k % len(x)]")

    def vector(self):
        return self.pick(
            "one({atom}).tanh()",
            "two({atom} * {atom}).sin()",
            "({atom} + t * {atom}).tanh()",
            "{atom} * weight",
            "{atom}.detach() + 1",
            "(x @ {atom}).softmax(0) @ x",
            "x[x[:, 0] > {atom}[1]].sum(0)",
            "({atom} * 2 if {test} else -{atom})",
            "refine({atom}, k % 3) * 1",
            "torch.stack(vs).mean(0)",
            "torch.cat(vs)[-4:] * 1",
            "sum([one(row) * {name} for row in x]).tanh()",
            "slope({atom}, x, k % 2) * 1",
            "by_weight({atom}) * 1",
            "settle({atom}.tanh()) * 1",
            "sum(split({atom}, k % 3)).tanh()",
            "collect({atom}, k % 3, vs) * 1",
            "td.fork(lambda v: split(v * b, 1)[-1], vs[-2:])[0] * 1",
            "sum(list(map(lambda v: refine(v + a, k % 3), vs[-2:]))).sin()",
            "one(x[x[:, 1] > t]).sum(0)",
            "{atom} / math.sqrt(len(x))",
            "({atom} * two({atom})).relu().sqrt()",
        )

    def test(self):
        return self.pick(
            "{atom}.sum() > 0.1",
            "not {atom}[1] > 0.1",
            "{atom}.argmax().item() == k % 4",
            "k % 2",
            "world.is_over",
            "len(vs) > 2",
            "len(x) > 3 and {atom}[0] < 0.1",
            "t > 0.5 or float({atom}[2]) > 0.3",
        )

    def simple(self):
        if self.has_memory and self.rng.random() < 0.4:
            return self.pick(
                "memory.write({atom})",
                "{name} = memory.read({atom})",
                "memory.h = {name} = {vector}",
                "memory.h = memory.h * 1; memory.h += {atom}",
                "memory.write(a); {name} = sum([memory.last * v for v in vs]).tanh()",
            )
        return self.pick(
            *["{name} = {vector}"] * 8,
            *["vs.append({vector})"] * 2,
            "{name} = {atom}",
            "c = c * 1; b = c.view(4)\nif {test}:\n    {name} += 1",
            "a = a * 1; a @= weight.outer(weight)",
            "a = a * 1; d = {{**d, 'v': torch.cat([a[:2], b[2:]])}}; a += 1",
            "vs = [*vs, push(vs, {name}) or {name}][-4:]",
            "{name}, {name} = {vector}, {name}",
            "vs.append({name})",
            "c = c * 1; vs[0], c[k % 4], k = {vector}, {atom}.sum(), k + 1",
            "push(vs, {name}); k = len(vs); {name} = vs[-1]",
            "b = b + 1; t = float(halve(b) + b[0].item()) % 1",
            "vs[-1] = vs[-1] + 1; vs[-1] += {name}",
            "a, (b, *more) = {atom}, [{vector}, *vs]; k = len(more)",
            "vs[0] = {vector}",
            "vs += [{vector}]",
            "vs = [{vector}]",
            "{name} = vs.pop() * 2 if len(vs) > 1 else {vector}",
            "d['v'] = {vector}",
            "d['n'] += 1; k = k + d['n']",
            "a = a * 1; b = a; a += {vector}",
            "c = c + 0; c[k % 4] = {atom}.sum()",
            "b = b * 2; vs.append(b); b.add_(t)",
            "k = int({atom}.argmax()) + len(vs)",
            "t = min(1.0, abs({atom}[0].item()) + 0.1)",
            "t *= 0.9; k += 1",
            "def mix(v):\n    return (v * {name} + t).sin()\nt /= 2\n{name} = mix({atom})",
            "{name} = repeated(lambda v: two(v + a).tanh(), {atom}, k % 3) * 1",
            "seen, over = world.step(k); {name} = {name} * torch.from_numpy(seen); k += over",
            "world.step({atom}.argmax()); {name} = {name} + world.state[k % 4]",
            "n = {atom}.detach().numpy() * 2; n[k % 4] += t; k = int(np.argmax(n))",
            "x = torch.cat([x, {atom}[None]])[-6:]",
            self.rng.choice(
                ["log.append(k)", "c = c * 1; e = c[1:]; c *= 2; a = a + e.sum()", *["pass"] * 4]
            ),
        )

    def block(self, depth, in_loop):
        lines = [self.statement(depth, in_loop) for _ in range(self.rng.randint(1, 3))]
        return textwrap.indent("\n".join(lines), "    ")

    def statement(self, depth, in_loop):
        kind = self.rng.randrange(12) if depth else 11
        if kind < 2:
            tail = f"\nelse:\n{self.block(depth - 1, in_loop)}" * kind
            return f"if {self.test()}:\n{self.block(depth - 1, in_loop)}{tail}"
        if kind < 4:
            tail = f"\nelse:\n{self.block(0, in_loop)}" * (self.rng.random() < 0.2)
            return f"{self.loop()}\n{self.block(depth - 1, True)}{tail}"
        if kind in (6, 7):
            return self.nearly_independent_loop(depth)
        if kind == 4 or (kind == 11 and self.rng.random() < 0.1):
            jump = self.rng.choice(["break", "continue"] * 2 * in_loop + [f"return {self.result}"])
            return f"if {self.test()}:\n    {jump}"
        if kind == 5:
            body = self.block(depth - 1, in_loop)
            guarded = f"try:\n{body}\nexcept KeyError:\n    k = 0"
            return self.rng.choice(
                [guarded, self.pick("with torch.no_grad():\n    {name} = {vector}")]
            )
        return self.simple()

    def loop(self):
        self.counters += 1
        i = f"i{self.counters}"
        return self.pick(
            "for row in x:\n    {name} = ({name} + row).tanh()",
            f"for {i} in range(len(x)):\n    k = k + {i}",
            f"for {i}, (p, q) in enumerate(zip(x[1:], reversed(x))):\n    b = (p * q + {i}).sin()",
            f"for {i} in range(k % len(x) + 1):\n    c = (c + x[{i} % len(x)]).sin()",
            "for v in vs[-2:]:\n    {name} = two(v).tanh()",
            "for layer in (one, two):\n    {name} = layer({name}).tanh()",
            f"{i} = 0\nwhile {i} < 3 and ({{test}}):\n    {i} += 1",
        )

    def nearly_independent_loop(self, depth):
        """Write a loop whose turns seem to share only lists and totals, and mostly do."""
        self.counters += 1
        v = f"v{self.counters}"
        heads = [
            f"for {v} in x:",
            f"for {v} in vs[:3]:",
            f"for {v}_i in range(k % 4):\n    {v} = x[{v}_i % len(x)] * {v}_i",
            f"for {v}_i, ({v}, _) in enumerate(zip(x, vs)):",
        ]
        lines = [
            *[f"{v} = ({v} + {{vector}}).sin()"] * 3,
            f"if {v}.sum() > 0.2:\n    continue",
            f"if {v}[0] > 0:\n    {v}_all.append(two({v}))",
            f"{v}_all.append({v})",
            f"{v}_all.append({{atom}})",
            f"{v}_sum += one({v}) * {{atom}}",
            f"if {{test}}:\n    {v}_sum += {v}",
            f"{{name}} = {{name}} + {v}.tanh() - t",
            f"c = c + {v}.sum()",
            f"k += int({v}.argmax())",
            f"push(vs, {v})",
            f"{v} = {v} * halve({{name}})",
            f"{v} = {v} + world.step(1)[1]",
        ]
        body = [self.pick(*lines) for _ in range(self.rng.randint(1, 3))]
        body += [self.nearly_independent_loop(depth - 1)] if depth > 1 and self.counters % 2 else []
        start = self.pick("0", "0.5", "a * 1", "b")
        return "\n".join(
            [
                f"{v}_all, {v}_sum = {self.rng.choice(['[]', '[]', '[]', 'vs'])}, {start}",
                self.rng.choice(heads),
                textwrap.indent("\n".join(body), "    "),
                f"vs.append((x[0] + sum({v}_all[-3:]) + {v}_sum).tanh())",
            ]
        )

    def source(self):
        blocks = ["    memory.h = a * 1"] * (self.has_memory and self.rng.random() < 0.9)
        blocks += [self.block(2, False) for _ in range(self.rng.choice([1, 1, 1, 2]))]
        body = "\n".join([*blocks, f"    return {self.result}"])
        return f"{HEAD}{textwrap.indent(body, '    ')}\n    return example, memory\n"


def program(seed, folder):
    """Return a function for one example, its weights, and the state that its examples share."""
    (path := folder / f"program_{seed}.py").write_text(Writer(seed).source(), "utf-8")
    torch.manual_seed(seed)
    one, two = nn.Linear(4, 4).double(), nn.Linear(4, 4).double()
    weight, log = nn.Parameter(torch.rand(4, dtype=torch.float64)), []
    example, memory = runpy.run_path(str(path))["build"](one, two, weight, log)
    return example, [*one.parameters(), *two.parameters(), weight], Shared(log, memory)


def examples(rng, count=5):
    matrices = [torch.randn(rng.randint(1, 5), 4, dtype=torch.float64) for _ in range(count)]
    numbers = [[draw() for _ in matrices] for draw in (lambda: rng.randrange(6), rng.random)]
    return matrices, *numbers, [rng.random() for _ in matrices]
