"""Gradients that an example takes itself are the loop's, and share steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from like_a_loop import Programs
from models import skip_on_older_torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from with_loop import assert_like_loop, rows

import treefold as td
from treefold._tuning import thresholds

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_batched")]
torch.manual_seed(0)
NET = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4))
FROZEN = copy.deepcopy(NET).requires_grad_(False)
ONE_STEP, STEPPED, RIGHT = Programs(), Programs(), Programs()


def as_handed_out(result):
    """A batch's results are copies, which under `no_grad` need no gradient."""
    return [x.clone() for x in result] if isinstance(result, tuple) else result.clone()


def energy(x, net=NET):
    return net(x - x.mean(0)).tanh().sum() + x.square().sum()


@ONE_STEP
@torch.enable_grad()
def forces(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(energy(x), x)[0]


@ONE_STEP
@torch.enable_grad()
def forces_to_train_on(x):
    x = x.detach().requires_grad_(True)
    total = energy(x)
    return total, torch.autograd.grad(total, [x], create_graph=True)[0]


@ONE_STEP
@torch.enable_grad()
def a_second_derivative_with_weights_of_its_own(x):
    scale = torch.ones(4, requires_grad=True)
    y = NET(x * scale).softmax(0)
    (first,) = torch.autograd.grad(y, scale, x.sin(), create_graph=True)
    return torch.autograd.grad(first.square().sum(), scale)[0]


@ONE_STEP
@torch.enable_grad()
def by_a_hidden_layer(x):
    hidden = NET[0](x).view(-1, 2, 4)
    scores = NET[2](hidden.flatten(1).relu()).mean(0) + hidden.sum()
    return torch.autograd.grad(scores[scores.argmax()], hidden)[0]


@ONE_STEP
@torch.enable_grad()
def by_shared_weights(x):
    slopes = torch.autograd.grad(NET(x).square().mean(), list(NET.parameters()))
    return slopes[0], torch.stack([slope.norm() for slope in slopes])


@RIGHT
@torch.enable_grad()
def by_a_weight_that_is_not_used(x):
    found = torch.autograd.grad(
        NET[0](x).sin().sum(), [NET[0].bias, NET[2].bias], allow_unused=True
    )
    return found[0] + (found[1] is None)


@ONE_STEP
@torch.enable_grad()
def an_inner_loop(x):
    weights = [weight.clone() for weight in NET[0].parameters()]
    for _ in range(2):
        loss = F.linear(x, *weights).tanh().square().mean()
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]
    return F.linear(x * 2, *weights).square().mean()


@ONE_STEP
@torch.enable_grad()
def backward_twice(x):
    x = x * 1
    x.requires_grad = True
    energy(x, FROZEN).backward()
    energy(x * 2, NET).backward(inputs=[x])
    return x.grad


@ONE_STEP
def steps_of_its_own_length(x):
    y, force = x * 1, forces(x)
    y.add_(force, alpha=-1 / len(x))
    y.addcdiv_(force, force.abs() + 1, value=0.1 / force.norm().item())
    return torch.sub(y, force, alpha=force.mean()).addcmul(x, x, value=len(x) / 9)


def relax(make):
    @torch.enable_grad()
    def example(x):
        x = x.clone().requires_grad_()
        optimiser = make([x])
        for _ in range(3):
            optimiser.zero_grad()
            energy(x, FROZEN).backward()
            optimiser.step()
        return x.detach()

    return example


ONE_STEP["sgd"] = relax(lambda x: torch.optim.SGD(x, lr=0.1, momentum=0.9))
ONE_STEP["adam"] = relax(lambda x: torch.optim.Adam(x, lr=0.1))
ONE_STEP["func_grad"] = lambda x: torch.func.grad(energy)(x)
ONE_STEP["func_vjp"] = lambda x: torch.func.vjp(NET, x)[1](x.sin())[0]
ONE_STEP["func_jacrev"] = lambda x: torch.func.jacrev(NET)(x.mean(0))
ONE_STEP["func_jacfwd"] = lambda x: torch.func.jacfwd(NET)(x.mean(0))
ONE_STEP["func_jvp"] = lambda x: torch.func.jvp(NET, (x.mean(0),), (x.sin().sum(0),))[1]
ONE_STEP["func_hessian"] = lambda x: torch.func.hessian(lambda y: NET[0](y).tanh().sum())(x.mean(0))
RIGHT["func_jvp_by_rows"] = lambda x: torch.func.jvp(lambda y: y * x, (x * 1,), (x.sin(),))[1]


@RIGHT
def a_zero_tangent_times_infinity(x):
    mask, scale = x.mean(0) > 0.3, x.square().mean(0) + 1

    def scores(y):
        return (NET(y).masked_fill(mask, -torch.inf) * scale).exp()

    return torch.func.jacfwd(scores)(x.mean(0)).detach()


@RIGHT
def an_axis_that_is_dropped_under_a_view(x):
    y = NET(x[:1]) * 1
    first = y[0, :2]
    y.squeeze_(0)
    y[0] = 5
    return first + y.sum()


@STEPPED
@torch.enable_grad()
def relaxing_until_it_settles(x):
    for _ in range(9):
        x = x.detach().requires_grad_()
        force = -torch.autograd.grad(energy(x), x)[0]
        if force.norm() < 2:
            break
        x = x + 0.1 * force
    return x.detach()


@STEPPED
@torch.enable_grad()
def a_branch_between_the_leaf_and_its_gradient(x):
    x = x.clone().requires_grad_()
    total = 0
    for row in x:
        unused = (row * 0).abs().sqrt()
        total = total + (NET(row).tanh().sum() if row[0] > 0 else row.square().sum())
        if unused.sum() > 1:
            total = total + unused.sum()
    return NET(torch.autograd.grad(total, x)[0])


@RIGHT
@torch.enable_grad()
def an_inner_loop_that_reads_a_score(x):
    weights = list(NET[0].parameters())
    for _ in range(2):
        slopes = torch.autograd.grad(F.linear(x, *weights).square().mean(), weights)
        weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]
        F.linear(x, *weights).argmax().item()
    return F.linear(x, *weights)


@RIGHT
@torch.enable_grad()
def by_a_hidden_layer_after_a_read(x):
    hidden = NET[0](x[0])
    scores = NET[2](hidden.tanh())
    return torch.autograd.grad(scores[scores.argmax().item()], hidden)[0]


@RIGHT
@torch.enable_grad()
def lbfgs(x, energy=energy):
    x = x.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([x], max_iter=4)

    def closure():
        optimiser.zero_grad()
        (total := energy(x, FROZEN)).backward()
        return total

    optimiser.step(closure)
    return x.detach()


class Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx, sheet, column, place):
        ctx.place = place
        sheet.data[:, place] = column
        return sheet

    @staticmethod
    def backward(ctx, slope):
        return slope, slope[:, ctx.place], None


@RIGHT
def a_function_that_writes_to_its_argument(x):
    sheet = torch.zeros(4, 3)
    for place in range(3):
        sheet = Fill.apply(sheet, NET(x[0] + sheet[:, :place].sum(1)), place)
    return sheet.sum(1)


@RIGHT
def a_transform_after_a_print(x):
    print(end="")
    return torch.func.grad(energy)(NET(x))


@pytest.mark.parametrize("name", ONE_STEP)
def test_it_is_traced_whole(name):
    report = assert_like_loop(ONE_STEP[name], rows(), weights=NET.parameters(), view=as_handed_out)
    skip_on_older_torch(report.not_traced)
    assert [(x.rows, x.batched) for x in report.steps] == [(6, True)], str(report)[:600]


@pytest.mark.parametrize("name", STEPPED)
def test_it_runs_in_lockstep(name, monkeypatch, counts):
    monkeypatch.setattr("treefold._tuning.thresholds.lockstep_dearness", float("inf"))
    assert_like_loop(STEPPED[name], rows(), weights=NET.parameters(), view=as_handed_out)
    assert counts.lockstep_batches >= 2


@pytest.mark.parametrize("name", RIGHT)
def test_it_gives_what_a_loop_gives(name):
    assert_like_loop(RIGHT[name], rows(), weights=NET.parameters(), view=as_handed_out)


@pytest.mark.parametrize("mark", [lambda f: f, td.traced], ids=["wrapped", "traced"])
def test_a_hessian_by_a_tensor_of_varying_size(mark):
    example = mark(lambda x: torch.func.hessian(lambda y: NET[0](y).tanh().sum())(x).sum())
    assert_like_loop(example, rows(2, 4, 3), view=as_handed_out)


def test_an_optimiser_for_each_example_is_batched_from_the_first_batch():
    report = td.explain(td.autobatch(ONE_STEP["sgd"]), torch.randn(8, 3, 4))
    skip_on_older_torch(report.not_traced)
    assert min(step.rows for step in report.steps) == 8


def test_lbfgs_for_each_example_shares_steps():
    marked = td.traced(energy)
    model = td.autobatch(lambda x: lbfgs(x, marked), stack=False)
    assert len(td.explain(model, rows(*range(3, 19))).steps) <= 16


def test_gradients_by_shared_weights_take_linear_work():
    model, batch, work = td.autobatch(by_shared_weights), rows(*[5, 6] * 16), []
    model(batch)
    for run in (lambda: list(map(by_shared_weights, batch)), lambda: model(batch)):
        with FlopCounterMode(display=False) as counter:
            run()
        work.append(counter.get_total_flops())
    assert 0 < work[1] <= 2 * work[0]


@pytest.mark.parametrize("source", ["a weight", "an argument"])
def test_backward_still_reaches_what_is_not_the_examples_own(source):
    def example(x):
        own = torch.ones(4, requires_grad=True)
        energy(x * own, net if source == "a weight" else FROZEN).backward()
        return own.grad

    found = []
    for wrap in (lambda f: lambda xs: torch.stack([*map(f, xs)]), td.autobatch):
        net, model = copy.deepcopy(NET), wrap(example)
        torch.manual_seed(0)
        for turn in range(3):
            batch = [x.requires_grad_(source == "an argument" and turn > 0) for x in rows()]
            result = model(batch)
        found.append((result, [x.grad for x in (*batch, *net.parameters())]))
    assert_close(*found)


def test_a_leaf_that_is_returned_gets_its_gradient():
    def example(x):
        leaf = (x * 2).requires_grad_()
        return leaf, energy(leaf)

    model = td.autobatch(lambda x: torch.autograd.grad(*example(x)[::-1])[0], stack=False)
    for _ in range(3):
        batch = rows()
        assert_close(model(batch), [forces(x * 2) for x in batch])


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("is_lockstep_first", [True, False])
def test_a_second_derivative_keeps_out_of_an_ignored_example(trace, is_lockstep_first, monkeypatch):
    def example(x):
        x = x.detach().requires_grad_()
        h = NET(x).tanh()
        if x[0, 0].item() > 5:
            h = rare(h).tanh()
        return torch.autograd.grad(h.sin().sum(), x, create_graph=True)[0]

    monkeypatch.setattr(thresholds, "is_lockstep_first", is_lockstep_first)
    rare, batch, found = nn.Linear(4, 4), rows(2, 3, 4, 3), []
    batch[0][0, 0] = 9
    for run in (lambda xs: [*map(example, xs)], td.autobatch(example, stack=False, trace=trace)):
        loss = torch.cat(run(batch)[1:]).sum()
        found.append(torch.autograd.grad(loss, [NET[0].weight, rare.weight], allow_unused=True))
    assert found[0][1] is None
    assert_close(*found)


def test_a_gradient_by_a_weight_goes_through_the_steps_before(monkeypatch):
    def example(x):
        for _ in range(int(x[0].argmax()) + 1):
            x = NET(x).tanh()
        return torch.autograd.grad(NET(x).square().sum(), NET[0].bias)[0]

    monkeypatch.setattr(thresholds, "is_lockstep_first", True)
    batch = rows()
    assert_close(td.autobatch(example)(batch), torch.stack([*map(example, batch)]))


@pytest.mark.parametrize("inner", [NET, FROZEN], ids=["used again", "not used again"])
def test_a_gradient_by_a_weight_goes_through_an_arguments_graph(inner):
    def example(h):
        return torch.autograd.grad(inner(h).square().sum(), NET[0].bias, allow_unused=True)[0]

    batch = rows()
    found = td.autobatch(example, stack=False)([*map(NET, batch)])
    assert_close(found, [example(NET(x)) for x in batch])
