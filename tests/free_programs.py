"""More statements for random programs: those whose steps cannot be foretold from the program."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from programs import INDEX, LONG, MATRIX, SCALAR, SHORT, Draft, Example, Ref, tensor

LIST = "list"


def added_in_place(m, x, y):
    total = alias = m.same(x) - y / 2
    total += y
    total.tanh_()
    return alias


def normalised(m, x, flag):
    """The square root is read either way, and has no derivative where it is discarded."""
    size = (x * (flag > 2)).square().sum().sqrt()
    return x / size if size > 0.01 else x.sin()


TORCH_CALLS = [
    (lambda m, x, y: (x * y - x / 3).tanh(), [LONG, LONG], LONG),
    (lambda m, x, y: m.cell(torch.cat([x, y])).sin(), [LONG, LONG], LONG),
    (lambda m, x: F.layer_norm(m.heads[1](x[None])[0] + m.start, [3]), [LONG], LONG),
    (lambda m, i: m.table(i[None])[0], [INDEX], LONG),
    (lambda m, x: (x @ m.first.t()).tanh(), [LONG], SHORT),
    (lambda m, x: x[1] * m.second[0], [MATRIX], LONG),
    (lambda m, x, y: torch.outer(x, y).cos(), [SHORT, LONG], MATRIX),
    (lambda m, x, i: x.gather(0, (i % 3)[None])[0], [LONG, INDEX], SCALAR),
    (lambda m, x, k: x.chunk(3)[2] * k.tanh() + x.flip(0).sin(), [LONG, SCALAR], LONG),
    (added_in_place, [LONG, LONG], LONG),
]
READING_CALLS = [
    (lambda m, x: x[x > 0.123].sum() * m.start.tanh(), [LONG], LONG),
    (lambda m, x: x.sin() * x.detach().cpu().numpy().max().clip(-1, 1), [LONG], LONG),
    (lambda m, i, x: [x.sin(), x.cos()][i % 2], [INDEX, LONG], LONG),
    (normalised, [LONG, INDEX], LONG),
]


class TorchCall(NamedTuple):
    function: Any
    arguments: tuple
    grad: bool

    def run(self, machine, values):
        with torch.set_grad_enabled(self.grad and torch.is_grad_enabled()):
            given = map(tensor, machine.resolve(self.arguments, values))
            return [self.function(machine, *[x.to(machine.start.device) for x in given])]


class MakeList(NamedTuple):
    members: list

    def run(self, machine, values):
        members = machine.resolve(self.members, values)
        return [machine.library.ragged(members, like=torch.zeros(3, dtype=torch.float64))]


class Control(NamedTuple):
    """Runs bodies, each a function from one vector to another that sees the values so far."""

    how: Any
    arguments: list
    bodies: list
    grad: bool

    def run(self, machine, values):
        functions = [
            lambda x, body=body: tensor(machine(body, [*values, x])) for body in self.bodies
        ]
        arguments = map(tensor, machine.resolve(self.arguments, values))
        with torch.set_grad_enabled(self.grad and torch.is_grad_enabled()):
            return self.how(machine.library, *functions, *arguments)


def branch(library, first, second, x):
    return [first(x) if x[0] > 0.123 else second(x)]


def repeat(library, body, x):
    for _ in range(3):
        if float(x.detach().sum()) < -0.321:
            break
        x = body(x)
    return [x]


def fork(library, body, *xs):
    return library.fork(body, xs)


def body(outer):
    rules = outer.rules if outer.rng.random() < 0.3 else [torch_call(TORCH_CALLS), outer.rules[0]]
    draft = Draft(outer.rng, outer.features, rules)
    draft.makers = [*outer.makers, None]
    draft.unused = {type: list(refs) for type, refs in outer.unused.items()}
    draft.unused.setdefault(LONG, []).append(Ref(len(outer.makers)))
    draft.fill(outer.rng.randrange(4))
    return Example(draft.statements, draft.value(LONG), draft.makers)


def control(how, bodies, sizes):
    def rule(draft):
        arguments = [draft.value(LONG) for _ in range(draft.rng.choice(sizes))]
        statement = Control(how, arguments, [body(draft) for _ in range(bodies)], draft.grad())
        draft.add(statement, [LONG] * len(arguments))

    return rule


def torch_call(table):
    def rule(draft):
        function, arguments, result = draft.rng.choice(table)
        draft.add(TorchCall(function, tuple(map(draft.value, arguments)), draft.grad()), [result])

    return rule


def use_list(draft):
    rng = draft.rng
    members = [draft.value(LONG) for _ in range(rng.choice([0, 0, 1, 2, 5]))]
    if members and rng.random() < 0.5:
        draft.call("pool", (members, draft.value(LONG)), [LONG])
        return
    if rng.random() < 0.6 or not draft.unused.get(LIST):
        draft.add(MakeList(members), [LIST])
    chosen, use = rng.choice(draft.unused[LIST]), rng.choice(["pool", "weigh", "torch"])
    if use == "torch":
        draft.add(TorchCall(lambda m, xs: xs.sin().sum(0), (chosen,), draft.grad()), [LONG])
    else:
        draft.call(use, (chosen, draft.value(LONG)), [LONG if use == "pool" else LIST])


WEAVABLE_RULES = {
    "list": use_list,
    "torch": torch_call(TORCH_CALLS),
    "fork": control(fork, 1, range(4)),
}
FREE_RULES = WEAVABLE_RULES | {
    "read": torch_call(READING_CALLS),
    "branch": control(branch, 2, [1]),
    "repeat": control(repeat, 1, [1]),
}
