"""Memory and time of loops that index a tensor row by row, at one length and at ten times that.

    python benchmarks/indexing.py [--length 100] [--examples 16] [--width 64]

Memory is the peak of what torch's allocator holds during a batch and its backward pass.
"""

import argparse
import time
from itertools import accumulate, product

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import treefold as td


def reading(pick, prepare=lambda y: y):
    def program(layer, x):
        y, h = prepare(layer(x)), x[0]
        for t in range(len(x)):
            h = torch.tanh(h + pick(y, t)).view(-1)
        return h

    return program


def writing(write, start=lambda layer, x: torch.zeros(x.shape, dtype=x.dtype)):
    def program(layer, x):
        out = start(layer, x)
        for t in range(len(x)):
            write(out, t, layer(x[t]))
        return out.sum()

    return program


def assign(out, t, h):
    out[t] = h


def assign_slice(out, t, h):
    out[t : t + 1] = h


def assign_column(out, t, h):
    out[:, t] = h


def add(out, t, h):
    out[t] += h


def recur(out, t, h):
    previous = out[t - 1]
    out[t] = torch.tanh(previous + h)


PROGRAMS = {
    "y[t]": reading(lambda y, t: y[t]),
    "y[:, t]": reading(lambda y, t: y[:, t], lambda y: y.T),
    "y[0][t]": reading(lambda y, t: y[0][t], lambda y: y[None]),
    "y[t:t+1]": reading(lambda y, t: y[t : t + 1]),
    "y[t:t+3]": reading(lambda y, t: y[t : t + 3].sum(0)),
    "out[t] = h": writing(assign),
    "out[t] = h, pending": writing(assign, lambda layer, x: layer(x)),
    "out[:, t] = h": writing(
        assign_column, lambda layer, x: torch.zeros(x.shape[::-1], dtype=x.dtype)
    ),
    "out[t:t+1] = h": writing(assign_slice),
    "out[t] += h": writing(add),
    "out[t] += h, pending": writing(add, lambda layer, x: layer(x)),
    "out[t].copy_(h)": writing(lambda out, t, h: out[t].copy_(h)),
    "out[t] = f(out[t-1])": writing(recur),
}


def batch(name, length, examples, width, grad, equal):
    """A function that runs one batch."""
    layer = nn.Linear(width, width)
    xs = [torch.randn(length - (0 if equal else i * length // 32), width) for i in range(examples)]

    def run():
        with torch.set_grad_enabled(grad):
            result = td.autobatch(lambda x: PROGRAMS[name](layer, x))(xs)
        if grad:
            result.sum().backward()

    return run


def peak_bytes(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found:
        run()
    events = [x for x in found.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("length", 100), ("examples", 16), ("width", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Program | Gradients | Lengths | MB | MB at ten times | Memory ratio | Time ratio |")
    print("|---|---|---|---|---|---|---|")
    for name, grad, equal in product(PROGRAMS, (False, True), (True, False)):
        runs = [
            batch(name, length, options.examples, options.width, grad, equal)
            for length in (options.length, 10 * options.length)
        ]
        runs[0]()  # which finds how to batch each call
        short, long = (peak_bytes(run) / 2**20 for run in runs)
        print(
            f"| `{name}` | {'yes' if grad else 'no'} | {'equal' if equal else 'mixed'} "
            f"| {short:.1f} | {long:.1f} | {long / short:.1f} "
            f"| {seconds(runs[1]) / seconds(runs[0]):.1f} |"
        )


if __name__ == "__main__":
    main()
