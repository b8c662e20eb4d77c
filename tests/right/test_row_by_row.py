"""Long loops that index give the loop's results, in memory that is linear in their length."""

import random

import pytest
import torch
from indexing import PROGRAMS, batch, peak_bytes
from like_a_loop import Programs, assert_like_a_loop

LENGTHS = (40, 33, 40)
recorded, rare = Programs(), Programs()


def filled(m, x):
    out = x.new_zeros(x.shape)
    for t in range(len(x)):
        out[t] = m.a(x[t])
    return out


@recorded
def other_ways_to_pick(m, x):
    y = m.a(x)
    return sum(
        y[t, 1] + y[..., t, :] + y[None, t][0] + y.select(0, int(t)) + y.narrow(-2, int(t), 1)[0]
        for t in torch.arange(len(x))
    ) + sum(y[t, 1] * y[-t, [0, 2, 2, 3]] for t in range(len(x)))


@recorded
def rows_and_windows_see_a_write(m, x):
    y = m.a(x)
    rows = [y[t] for t in range(len(x))] + [y[t : t + 2] for t in range(len(x) - 1)]
    y *= 2
    rows[30] += 1
    rows[-3] += 1
    return torch.cat([y.flatten(), *[row.flatten() for row in rows]])


@recorded
def rows_of_a_written_tensor_are_views(m, x):
    out = filled(m, x)
    row, part = out[2], out[3][1:]
    out[3] = m.b(x[0])
    out += 1
    row *= 2
    return torch.cat([out.flatten(), row, part])


@recorded
def row_is_copied_when_it_is_assigned(m, x):
    out, h = x.new_zeros(x.shape), m.a(x[0])
    for t in range(len(x)):
        out[t] = h
        h += out[t - 1] / 8
    return out


@recorded
def written_without_gradients(m, x):
    out = m.a(x)
    with torch.no_grad():
        for t in range(len(x)):
            out[t] += out[t - 1] / 2
    return out


@recorded
def chunks_and_elements(m, x):
    out, h = filled(m, x), m.b(x)
    for t in range(0, len(x) - 3, 3):
        out[t : t + 2] = h[t : t + 2]
        out[t + 2, 1] = t
        out[t][0] = h[t, 0]
    return out


@recorded
def mask_and_read_between_writes(m, x):
    out = filled(m, x)
    for t in range(0, len(x), 8):
        out[t, out[t - 1] > 0] = out[t + 0].sum().item()
    before = out[out > 0]
    out[0] = 1
    return torch.cat([before, out.flatten()])


@recorded
def argument_is_written(m, x):
    for t in range(len(x)):
        x[t] = m.a(x[t]).detach()
    return m.b(x[0])


@recorded
def hook_on_the_whole(m, x):
    out = filled(m, x)
    if out.requires_grad:
        out.register_hook(lambda gradient: 2 * gradient)
    return out * 2


@rare
def hook_on_a_row_that_is_taken_twice(m, x):
    y = m.a(x)
    rows = [y[t // 2] for t in range(2 * len(x))]
    rows[-1].register_hook(lambda gradient: 2 * gradient)
    return sum(rows)


@rare
def hook_on_a_written_row(m, x):
    out = filled(m, x)
    row = out[3]
    row.register_hook(lambda gradient: 2 * gradient)
    return out + row


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", recorded)
def test_it_is_recorded_and_gives_the_loops_result(name, grad):
    assert_like_a_loop(recorded[name], LENGTHS, grad)


@pytest.mark.parametrize("name", rare)
def test_a_rare_case_gives_the_loops_result(name):
    assert_like_a_loop(rare[name], LENGTHS, is_recorded=False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_benchmarks_programs_give_the_loops_result(name):
    assert_like_a_loop(lambda m, x: PROGRAMS[name](m.a, x), LENGTHS)


def test_random_indexing_gives_the_loops_result(seed):
    def body(m, x):
        draw, axis = random.Random(seed), seed % 2
        out = m.a(x).repeat(1, 6) if seed % 3 else x.new_zeros(len(x), 24)
        kept, h = [], m.b(x[0]).sum()
        out[0, 0] = h
        for _ in range(70):
            t = draw.randrange(-20, 20)
            index = (slice(None),) * axis + (draw.choice([t, t, slice(t % 20, t % 20 + 1)]),)
            kind = draw.choices(range(7), [8, 8, 8, 1, 1, 1, 1])[0]
            if kind == 0:
                out[index] = h
            elif kind == 1:
                out[index] += h
            elif kind == 2:
                h = (out[index] + h).mean().tanh()
            elif kind == 3:
                kept = [*kept[-1:], out[index] if t % 4 else out[index][..., :1]]
            elif kind == 4 and kept:
                kept.pop().add_(h)
            elif kind == 5:
                h = h + out.mean()
            elif kind == 6:
                out += h / 4
        return torch.cat([y.flatten() for y in (out, h, *kept)])

    assert_like_a_loop(body, (24, 21), grad=seed % 4 > 0, is_recorded=False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_ten_times_the_length_takes_at_most_twelve_times_the_memory(name):
    for grad, equal in ((False, True), (True, False)):
        runs = [batch(name, length, 3, 32, grad, equal) for length in (32, 320)]
        runs[0]()
        short, long = map(peak_bytes, runs)
        assert long <= 12 * short
