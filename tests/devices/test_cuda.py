"""What CUDA and Apple's GPUs do otherwise than a CPU: autocast, flags, dtypes and copies."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import assert_same
from torch import nn

import treefold as td
import treefold.graph as tf
from treefold._device import transfers
from treefold._model.experience import Experience
from treefold._run.tally import Tally
from treefold._trace.rules import recurrent


def sequences():
    return [torch.randn(n, 8, device="cuda") for n in (3, 5, 4, 6)]


@pytest.mark.parametrize("name", ["cross_entropy", "square", "lstm", "interpolate"])
def test_a_traced_model_is_one_step_under_cuda_autocast(name):
    layer, lstm = nn.Linear(8, 8).cuda(), nn.LSTM(8, 8).cuda()
    tail = {
        "cross_entropy": lambda h: F.cross_entropy(h, h.argmax(1)),
        "square": lambda h: h.square()[0],
        "lstm": lambda h: lstm(h.float())[0][-1],
        "interpolate": lambda h: F.interpolate(h.T[None], scale_factor=2.0)[0, :, 0],
    }[name]
    with torch.autocast("cuda", torch.bfloat16):
        model = td.autobatch(td.traced(lambda x: tail(layer(x))))
        assert len(td.explain(model, sequences()).steps) == 1


@pytest.mark.parametrize("tail", [torch.Tensor.exp_, lambda h: h.pow_(2), lambda h: h.cumsum_(0)])
def test_a_write_keeps_its_dtype_under_cuda_autocast(tail):
    layer, batch = nn.Linear(8, 8).cuda(), sequences()

    def example(x):
        return tail(layer(x))[0]

    with torch.autocast("cuda", torch.bfloat16):
        assert td.autobatch(td.traced(example))(batch).dtype == example(batch[0]).dtype


def test_check_works_under_a_default_device():
    layer, batch = nn.Linear(8, 8).cuda(), sequences()
    with torch.device("cuda"):
        td.check(td.autobatch(lambda x: layer(x).sum(0)), batch)


def test_vmap_is_found_under_a_default_device():
    layer, batch = nn.Linear(4, 4).cuda(), list(torch.randn(8, 4, device="cuda"))
    with torch.device("cuda"):
        model = td.autobatch(lambda x: torch.linalg.inv(layer(x).view(2, 2)))
        assert all(step.batched for step in td.explain(model, batch).steps)


def test_a_step_runs_with_the_tf32_flag_of_its_call():
    seen, conv = [], nn.Conv1d(1, 1, 1)
    op = td.batched(lambda x: seen.append(torch.backends.cudnn.allow_tf32) or conv(x))

    def example(x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return op(x)

    td.autobatch(example)([torch.ones(1, 3)] * 2)
    assert not any(seen)


@pytest.mark.parametrize("tail", [lambda h: h.std(0), lambda h: h.sum(0) / len(h) ** 0.5])
def test_a_float32_model_sends_no_float64_which_mps_lacks(tail, monkeypatch):
    sent, on = set(), transfers.Parcel.on

    def spied(self, device):
        found = on(self, device)
        sent.update(x.dtype for x in found if not x.is_cpu)
        return found

    monkeypatch.setattr(transfers.Parcel, "on", spied)
    td.autobatch(td.traced(tail))(sequences())
    assert torch.float64 not in sent


def test_the_batchs_one_copy_is_from_pinned_memory(sim):
    embed = td.batched(nn.Embedding(10, 4).cuda())
    (model := td.autobatch(embed))([1, 2, 3])
    with sim.counting() as counts:
        model([1, 2, 3])
    assert counts.total_of("pinned") == counts.total_of("h2d")


def test_an_integer_product_on_a_gpu_falls_back_to_the_host():
    config = tf.ConfigProto(allow_soft_placement=True)
    with tf.Graph().as_default(), tf.Session(config=config) as sess, tf.device("/gpu:0"):
        assert sess.run(tf.matmul([[1, 2]], [[3], [4]])) == 11


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("lengths", [(3, 5, 1, 5), (4, 4)])
def test_recurrent_layers_are_one_packed_call_on_their_own_weights(kind, lengths, monkeypatch):
    layers, calls = kind(8, 4, 2, bidirectional=True).cuda(), []
    batch = [torch.randn(n, 2, 8, device="cuda") for n in lengths]

    def example(x):
        output, last = layers(x)
        return output.cumsum(0).sum(0).sum() + sum(y.sin().sum() for y in last)

    packed = recurrent._packed
    monkeypatch.setattr(recurrent, "_packed", lambda *x: calls.append(x[3]) or packed(*x))
    found, expected = td.autobatch(td.traced(example))(batch), torch.stack([*map(example, batch)])
    assert_same(found, expected, layers.parameters(), atol=1e-2, rtol=1e-2)
    assert [x.data_ptr() for x in calls[-1]] == [x.data_ptr() for x in layers._flat_weights]


def test_a_loop_replaces_batching_later_on_a_device():
    tally = Tally(steps=100, plans=1, operators=100, operators_in_loop=4000, in_loop=2000)
    losses = [Experience().note(tally, 8, torch.device(x), False) for x in ("cpu", "cuda")]
    assert losses[0] > 0 > losses[1]


def test_examples_that_share_nothing_end_up_in_a_loop(counts):
    layer = nn.Linear(8, 8).cuda()

    def chain(x):
        for _ in range(50):
            x = layer(x) * (2 if x[0] > 0 else -1)
        return x

    model = td.autobatch(chain)
    for _ in range(4):
        model([torch.randn(8, device="cuda")])
    assert counts.looped_examples


def test_lockstep_moves_data_between_the_host_and_the_device(counts, always_batched):
    layer = nn.Linear(4, 4).cuda()

    def example(state):
        for _ in range(int(state.sum()) % 3 + 2):
            with torch.no_grad():
                state = np.sin(layer(torch.from_numpy(state).to("cuda")).cpu().numpy())
        return torch.from_numpy(state)

    batch, model = (
        [np.full(4, n, np.float32) for n in range(16)],
        td.autobatch(example, stack=False),
    )
    for _ in range(2):
        torch.testing.assert_close(model(batch), list(map(example, batch)), atol=1e-2, rtol=1e-2)
    assert counts.lockstep_batches
