"""Values are on the device where a loop has them."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from models import TREES, Encoder, assert_like_loop, assert_same, loop, steps
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import treefold as td


class Split(Encoder):
    """Its table stays on the host."""

    def __init__(self, device, mark):
        super().__init__(mark=mark)
        self.join.to(device)
        self.device = device

    def forward(self, tree):
        if isinstance(tree, tuple):
            return self.join(self(tree[0]), self(tree[1]))
        h = self.leaf(torch.tensor(tree)) * 2
        assert h.is_cpu
        return h.to(self.device)


@pytest.mark.parametrize("mark", [td.batched, td.traced, lambda x: x])
@pytest.mark.parametrize("source", ["raw", "weaves", "schedule"])
def test_a_table_on_the_host_feeds_a_cell_on_the_device(device, mark, source, tmp_path):
    model = td.autobatch(module := Split(device, mark))
    td.save_weaves(map(model.weave, TREES), tmp_path / "weaves")
    given = {"raw": TREES, "weaves": td.load_weaves(tmp_path / "weaves")}
    assert_same(model(given.get(source) or model.collate(TREES)), loop(module), module.parameters())
    assert len(steps(model, TREES * 3)) == len(steps(model, TREES))


def test_one_operation_may_use_both(device):
    table, layer = nn.Embedding(10, 4), nn.Linear(4, 4).to(device)
    both = td.batched(nn.Sequential(table, Mover(device), layer))
    back = td.batched(lambda x: x.cpu().sin())

    def example(word):
        return (back(both(word)) + table.weight[word]).to(device).cos()

    weights = [*table.parameters(), *layer.parameters()]
    assert_same(td.autobatch(example)([1, 2, 3]), loop(example, [1, 2, 3]), weights)


class Mover(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, x):
        return x.to(self.device)


def test_without_weights_the_examples_decide(device):
    batch = list(torch.randn(3, 2, device=device))
    assert td.autobatch(td.batched(torch.sin))(batch).device == device


def test_a_weave_from_the_host_follows_the_model(device):
    layer = nn.Linear(2, 2)

    def example(x):
        h = layer(x)
        h = h.to(h.device) + torch.ones(2).to(h.device) + torch.ones_like(h, device=h.device)
        return h.to(h.device, torch.float64)

    model, batch = td.autobatch(example), torch.randn(3, 2)
    weaves = list(map(model.weave, batch))
    layer.to(device)
    assert_same(model(weaves), loop(example, batch.to(device)), layer.parameters())


def test_functions_of_blocks_may_use_a_devices_weights(device):
    layer = nn.Linear(2, 2).to(device)
    block = td.Vector(2) >> td.Function(layer) >> td.Function(lambda x: layer(x).tanh())
    expected = layer(layer(torch.eye(2, device=device))).tanh()
    assert_same(td.Compiler.create(block)([[1, 0], [0, 1]]), expected, layer.parameters())


def test_blocks_may_have_their_weights_on_both(device):
    table, layer = nn.Embedding(3, 2), nn.Linear(2, 2).to(device)
    model = td.Compiler.create(td.Scalar("int64") >> td.Function(table) >> td.Function(layer))
    assert_same(model([0, 1, 2]), layer(table.weight.to(device)), model.parameters())


def test_fusing_says_that_it_is_for_the_cpu(device):
    module = Encoder().to(device)
    with pytest.warns(UserWarning, match="only a model on the CPU"):
        assert_same(td.autobatch(module, fuse=True)(TREES), loop(module), module.parameters())


def reused_buffer(layer, x, d):
    buffer, total = x.clone(), layer(x)
    for _ in range(3):
        total = total.sin() + buffer
        buffer[0] += 1
        F.relu(buffer, inplace=True)
    return total


def written_through_a_view(layer, x, d):
    whole = torch.zeros(2, 4, device=d)
    row, before = whole[1], layer(x) + whole
    row += x
    return layer(whole) + before


def filled_with_pending_rows(layer, x, d):
    out = torch.zeros(3, 4, device=d)
    for i in range(2):
        out[i] = layer(x * i)
    return out


def by_a_devices_indices(layer, x, d):
    order = x.argsort()
    adjacency = torch.zeros(4, 4, device=d)
    adjacency[order[:2], order[2:]] = 1
    return adjacency @ layer(x)


def inside_an_operation(layer, x, d):
    mask = torch.tensor([1.0, 0, 0, 1], device=d)
    return td.batched(lambda h: h * mask)(layer(x))


def differentiated(layer, x, d):
    z = torch.ones(4, device=d).requires_grad_()
    return torch.autograd.grad(layer(z * x).sin().sum(), z, create_graph=True)[0]


def with_lengths_on_the_host(layer, x, d):
    return pack_padded_sequence(layer(x).view(2, 2, 1), torch.tensor([2, 1])).data


def changed_after_its_copy(layer, x, d):
    h = layer(x)
    copy = h.cpu()
    h += 1
    return copy * 2 + torch.ones(4) + h.cpu().mul_(2)


def copied_from_a_view(layer, x, d):
    h = layer(x) * 1
    copies = [h[0].cpu(), h.detach().cpu()]
    h.relu_()
    array = h.detach().cpu().numpy()
    array[0] = 9
    return copies[0] + copies[1] + h.cpu()


def converted(layer, x, d):
    ones = torch.ones(4, device=d)
    torch.as_tensor(ones, device=d).add_(1)
    row = torch.eye(4)[torch.tensor(1, device=d)]
    assert row.is_cpu and not torch.as_tensor(torch.ones(4, device=d), dtype=torch.int64).is_cpu
    return layer(x) * ones


def copied_from_an_array(layer, x, d):
    array = x.cpu().numpy().copy()
    y = torch.as_tensor(array, device=d)
    array[:] = 0
    return layer(y) + torch.zeros(4).type_as(y) + torch.ones(4).type_as(layer(y))


def asked_about(layer, x, d):
    n = torch.arange(4, device=d)
    assert (n.device, n.is_cpu, n[2].item(), len(n), n.cpu().is_cpu) == (d, False, 2, 4, True)
    return layer(x)[torch.tensor([True, False, True, True], device=d)] * n[1:]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "idiom",
    [
        *(reused_buffer, written_through_a_view, filled_with_pending_rows, by_a_devices_indices),
        *(inside_an_operation, differentiated, with_lengths_on_the_host, changed_after_its_copy),
        *(copied_from_a_view, converted, copied_from_an_array, asked_about),
    ],
)
def test_an_examples_own_tensors_act_as_in_a_loop(device, idiom, mode):
    if idiom is differentiated and mode is torch.inference_mode:
        return
    layer = nn.Linear(4, 4).to(device)
    with mode():
        batch = list(torch.randn(3, 4, device=device))

        def example(x):
            return idiom(layer, x, device)

        actual, expected = td.autobatch(example)(batch), loop(example, batch)
    assert_close(actual, expected)
    if expected.requires_grad:
        assert_same(actual, expected, layer.parameters())


def test_a_tensor_that_an_example_keeps_is_usable_anywhere(device):
    layer, kept = nn.Linear(2, 2).to(device), []

    def example(x):
        kept.append(torch.arange(2.0, device=device))
        return layer(x + kept[0]) * kept[0], kept[-1]

    batch, expected = list(torch.randn(3, 2, device=device)), torch.arange(2.0).to(device)
    results = td.autobatch(example, stack=False)(batch)
    assert [type(y) for _, y in results] == [torch.Tensor] * 3
    assert_close(results, [(layer(x + expected) * expected, expected) for x in batch])
    assert_close([kept[1] @ expected, kept[2].cpu().to(device)], [expected @ expected, expected])


def test_a_trace_may_make_tensors_on_the_host_and_move_them(device):
    def example(x):
        return (x * torch.arange(len(x)).to(x.device) + torch.tensor([2.0]).to(x.device)).sum()

    model = td.autobatch(td.traced(example))
    batch = [torch.randn(n, device=device) for n in (2, 3, 5)]
    assert_close(model(batch), loop(example, batch))
    assert len(steps(model, batch)) == 1


def test_types_with_devices_survive_pickling(device):
    model = td.autobatch(Split(device, td.batched))
    assert_close(model(pickle.loads(pickle.dumps([*map(model.weave, TREES)]))), model(TREES))


def test_probes_leave_the_devices_random_state_alone(device):
    model = td.autobatch(Encoder(nn.Sequential(nn.Linear(8, 4), nn.Dropout())).to(device))
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(model(TREES))
    assert_close(*results)


def test_autocast(device):
    with torch.autocast(device.type, torch.float16):
        assert_like_loop(Encoder().to(device), [TREES[0], TREES[2]], atol=0.02, rtol=0.02)


def test_the_text_of_a_computed_value_names_no_device(device):
    layer, xs = nn.Linear(2, 2).to(device), torch.ones(3, 2, device=device)

    def example(x):
        return "device=" in str(layer(x))

    assert example(xs[0]) == (not xs.is_cpu)
    assert not td.autobatch(example)(xs).any()
