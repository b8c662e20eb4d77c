"""`fuse=True` gives the default path's answers, or warns and takes that path."""

import copy
import random

import pytest
import torch
from models import assert_same
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._compile import formulas

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*not fused")]
TREES = [(i % 3, [(1, []), (2, [(i % 5, [])] * (i % 4))][: i % 3]) for i in range(40)]


class ChildSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop, self.scale = nn.Embedding(5, 4, sparse=True), nn.Dropout(0.5), 1.0
        self.side, self.cell = nn.Linear(4, 4), td.batched(td.nn.ChildSumTreeLSTM(4, 3))

    @td.batched
    def embed(self, word):
        x = self.drop(self.table(word).tanh() * self.scale)
        return x.view(len(x), -1), (self.side(x) * 0).sqrt()  # the second is never used

    def forward(self, tree):
        return self.cell(self.embed(tree[0])[0], [self(child) for child in tree[1]])


def names_in(walks):
    return {name for names, _ in walks for name in names}


def assert_like_default(model, batch=TREES):
    default = td.autobatch(model.module)
    weights = [x for name, x in model.named_parameters() if "side" not in name]
    assert_same(model(batch)[0], default(TREES)[0], weights)


def test_a_fused_model_follows_its_weights_flags_and_attributes(walks):
    model = td.autobatch(ChildSum(), fuse=True).eval()
    assert_like_default(model)
    assert names_in(walks) == {"embed", "cell"}
    model.table.weight = nn.Parameter(torch.randn(5, 4))
    nn.init.normal_(model.cell.sum_gates.weight)
    assert_like_default(model, list(map(model.weave, TREES)))
    assert_like_default(copy.deepcopy(model))
    model(TREES)[0].sum().backward()
    assert model.table.weight.grad.is_sparse and model.side.weight.grad is None
    model.scale = 0.0
    with torch.no_grad():
        assert_close(model(TREES), td.autobatch(model.module)(TREES))


def test_repeated_calls_get_masks_of_their_own_which_backward_uses(counts):
    module = ChildSum()
    result = td.autobatch(lambda word: module.embed(word)[0], fuse=True)([1] * 80)
    result.sum().backward()
    slope = 2 * (1 - module.table.weight[1].tanh() ** 2)
    assert counts.compiled_steps and len(result.unique(dim=0)) > 8
    assert_close(module.table.weight.grad.to_dense()[1], (result != 0).sum(0) * slope)


def test_a_bad_id_names_its_example():
    model = td.autobatch(ChildSum(), fuse=True).eval()
    for word in (-1, 5):
        with pytest.raises(IndexError) as caught:
            model([*TREES, (word, [])])
        assert caught.value.example_index == len(TREES)
    assert_like_default(model)


def test_other_batches_need_other_gradients(walks):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2, 2)
            self.used, self.unused = nn.Linear(2, 2), nn.Linear(2, 2)

        @td.batched
        def start(self, word):
            return self.table(word).sin().exp()

        @td.batched
        def step(self, h, c):
            return self.used(h).tanh(), self.unused(c).tanh()

        def forward(self, length):
            h = c = self.start(1)
            for _ in range(length):
                h, c = self.step(h, c)
            return h

    module = Recurrent()
    fused, default = td.autobatch(module, fuse=True), td.autobatch(module)
    for batch in ([3] * 70, [1]):
        assert_same(fused(batch), default(batch), module.parameters())
        module.table.requires_grad_(False)
    assert names_in(walks) == {"start", "step"}


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    "function",
    [
        Reverse.apply,
        lambda x: x * float(x.detach().max() > -9),
        nn.BatchNorm1d(2),
        lambda x: x if len(x) == 1 else 2 * x,
        lambda x: x if len(x) == 3 else 2 * x,
        lambda x: x if len(x) > 100 else 2 * x,
        lambda x: x * (len(x) % 2),
        lambda x: ((y := x * 1).requires_grad and y.register_hook(torch.neg), y)[1],
        lambda x: (setattr(y := x * 1, "data", y.data.round()), y)[1],
        lambda x: x * (random.random() < 2),
        lambda x: x * (x.tolist()[0][0] < 9),
        lambda x: x * torch.Tensor([2]),
    ],
    ids="backward reads buffer one three many odd hooks data coin list made".split(),  # noqa: SIM905
)
def test_what_cannot_be_traced_warns_once_and_takes_the_default_path(function):
    x, twin = torch.randn(5, 2, requires_grad=True), copy.deepcopy(function)
    model = td.autobatch(
        td.batched(lambda x: function(x).sin().cos().exp(), mixes_rows=True), fuse=True
    )
    with pytest.warns(UserWarning, match="not fused") as caught:
        for _ in range(2):
            assert_same(model(x), twin(x).sin().cos().exp(), [x])
    assert len(caught) == 1
    assert_close(*[getattr(f, "running_mean", None) for f in (function, twin)])


def test_an_operation_with_an_effect_has_it_in_every_step():
    rows = []
    step = td.batched(lambda x: rows.append(len(x)) or x.sin().cos(), mixes_rows=True)
    td.autobatch(lambda x: step(step(x)), fuse=True)(torch.ones(5, 2))
    assert rows == [5, 5]


def test_a_machine_without_a_compiler_takes_the_default_path(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    x = torch.rand(3, 7)
    model = td.autobatch(td.batched(lambda x: x.atan().erf().sinh()), fuse=True)
    with pytest.warns(UserWarning, match="not fused.*no C.. compiler") as caught:
        for _ in range(2):
            assert_close(model(x), x.atan().erf().sinh())
    assert len(caught) == 1


def test_a_bad_first_batch_does_not_end_fusing(counts):
    model = td.autobatch(ChildSum(), fuse=True).eval()
    weaves = [model.weave(tree) for tree in [(0, []), (5, [])]]
    with pytest.raises(IndexError):
        model(weaves[1:])
    model(weaves[:1])
    assert counts.compiled_steps == 2


def test_code_that_differs_from_the_operation_is_refused(monkeypatch):
    monkeypatch.setitem(formulas.FORMULAS, "atanh", "{0}")
    x = torch.rand(3, 2)
    with pytest.warns(UserWarning, match="gives other values"):
        assert_close(td.autobatch(td.batched(lambda x: x.atanh()), fuse=True)(x), x.atanh())


def test_complex_values_keep_their_gradients():
    x = torch.rand(3, 2, requires_grad=True)
    make, measure = (lambda x: torch.complex(x.sin(), x.exp())), (lambda z: z.abs().sin().exp())
    first, second = td.batched(make), td.batched(measure)
    with pytest.warns(UserWarning, match="not fused"):
        assert_same(td.autobatch(lambda x: second(first(x)), fuse=True)(x), measure(make(x)), [x])


def test_a_maximum_finds_its_input_again_and_a_buffer_may_change_before_backward(counts):
    mean = torch.rand(5)
    x = torch.randn(20, 5, requires_grad=True)

    def cell(x):
        return (x - mean).tanh().sum(1) + (x.sigmoid() * x.tanh()).amax(1)

    results = td.autobatch(td.batched(cell), fuse=True)(x), cell(x)
    mean += 1
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in results])
    assert counts.compiled_steps


def test_separate_results_of_many_sizes():
    x, double = torch.randn(3, 9, 2), td.batched(lambda x: 2 * x)
    model = td.autobatch(lambda x: double(x).split([1, 3, 0, 5]), stack=False, fuse=True)
    assert_close(model(x), [(2 * row).split([1, 3, 0, 5]) for row in x])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_keeps_its_gradients():
    layer, x = torch.jit.script(nn.Linear(2, 2)), torch.randn(3, 2)
    model = td.autobatch(td.batched(lambda x: layer(x).tanh()), fuse=True)
    with pytest.warns(UserWarning, match="TorchScript"):
        assert_same(model(x), layer(x).tanh(), layer.parameters())


def test_a_list_alone_is_fused_and_an_unknown_operator_is_named(counts):
    x = torch.randn(5, 2, requires_grad=True)
    assert_close(td.autobatch(td.batched(lambda xs: xs.mean()), fuse=True)([[*x]])[0], x.mean(0))
    assert counts.compiled_steps
    with pytest.warns(UserWarning, match="it calls flip"):
        td.autobatch(td.batched(lambda x: x.flip(1)), fuse=True)(x)
