"""What depends on the strides that a value would have in a loop."""

import pytest
import torch
import torch.nn.functional as F
from like_a_loop import Programs, assert_like_a_loop

recorded, rare = Programs(), Programs()
LAYOUTS = {
    "plain": lambda m, x: m.a(x),
    "transposed": lambda m, x: m.a(x).T,
    "follows_its_operand": lambda m, x: (m.a(x).T * 2).tanh() + 1,
    "transposed_twice": lambda m, x: (m.a(x).T * 2).T,
    "columns": lambda m, x: (m.a(x) * 2)[:, :2],
    "real_operand": lambda m, x: x.T * m.scale[:, None] + m.a(x).sum(),
    "after_a_write": lambda m, x: (m.a(x).T * 2).add_(1),
    "after_an_operation": lambda m, x: m.a(m.marked(x)).T * 2,
    "joined": lambda m, x: torch.cat([m.a(x)[:, i % 4, None] for i in range(6)], 1),
    "channels_last": lambda m, x: m.a(x).view(1, -1, 2, 2).permute(0, 3, 1, 2) * 2,
}
MAY_COPY = {
    "reshape": lambda h: h.reshape(-1),
    "flatten": torch.flatten,
    "contiguous_view": lambda h: h[...].contiguous(),
    "to": lambda h: h.to(memory_format=torch.contiguous_format),
    "last": lambda h: h.contiguous(memory_format=torch.channels_last) if h.dim() == 4 else h,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_value_tells_its_strides(layout):
    def body(m, x):
        h = LAYOUTS[layout](m, x)
        return torch.tensor([h.is_contiguous(), *h.stride(), h.stride(-1)])

    assert_like_a_loop(body)


@pytest.mark.parametrize("call", MAY_COPY)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_reaches_the_original_unless_it_was_copied(layout, call):
    def body(m, x):
        h = LAYOUTS[layout](m, x)
        MAY_COPY[call](h).mul_(3)
        return h

    assert_like_a_loop(body)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_view_raises_where_it_does_in_a_loop(layout):
    def body(m, x):
        h = LAYOUTS[layout](m, x)
        try:
            return h.view(-1)
        except RuntimeError:
            return -h.flatten()

    assert_like_a_loop(body)


@recorded
def contiguous_already(m, x):
    h = m.a(x) * 2
    return F.relu(h.contiguous(), inplace=True) + h


@recorded
def copied_and_never_written(m, x):
    h = m.a(x).T * 2
    return h.contiguous().view(-1) + h.sum()


@rare
def copy_is_written_to(m, x):
    h = m.a(x).T * 2
    return F.relu(h.contiguous(), inplace=True) + h


@rare
def original_is_written_to(m, x):
    copy = (h := m.a(x).T * 2).contiguous()
    h[0].zero_()
    return copy + h


@rare
def result_of_an_operation(m, x):
    return torch.tensor(m.marked(x).stride())


@rare
def strided_view_of_a_transposed_result(m, x):
    return (m.a(x).T * 2).as_strided((3,), (2,))


@rare
def offset_of_a_view(m, x):
    return torch.tensor(m.a(x)[1].storage_offset())


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", recorded)
def test_it_is_recorded_and_gives_the_loops_result(name, grad):
    assert_like_a_loop(recorded[name], grad=grad)


@pytest.mark.parametrize("name", rare)
def test_a_rare_case_gives_the_loops_result(name):
    assert_like_a_loop(rare[name], is_recorded=False)
