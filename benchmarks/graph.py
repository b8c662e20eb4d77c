"""Time treefold.graph against the same computations written directly in torch, and as it grows.

The comparisons are a while_loop of small operations and one policy-gradient update of SeqGAN's
generator, given samples and their rewards.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
import torch.nn.functional as F
from harness import Batch, Contender
from torch import Tensor, nn

import treefold.graph as tf

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import seqgan

WARM_UP = 2
ROWS, WIDTH = 8, 16  # of the loop's state
RATE, EPSILON = 0.003, 1e-8

Workload = tuple[dict[str, Contender], Callable[[], Any]]  # and a maker of random inputs


def small_loop(iterations: int, differentiate: bool) -> Workload:
    """`h = tanh(h @ w + x)` over and over, and perhaps the gradient for `w`."""
    w = (torch.randn(WIDTH, WIDTH) / WIDTH**0.5).mul(0.5).requires_grad_(differentiate)
    found: dict[str, Sequence[Any]] = {}

    with tf.Graph().as_default():
        x, weights = tf.placeholder(tf.float32, [ROWS, WIDTH]), tf.Variable(w.detach().numpy())
        _, h = tf.while_loop(
            lambda i, _: i < iterations, lambda i, h: (i + 1, tf.tanh(h @ weights + x)), (0, x)
        )
        loss = tf.reduce_sum(tf.square(h))
        fetches = [loss, *(tf.gradients(loss, weights) if differentiate else [])]
        session = tf.Session()
        session.run(weights.initializer)

    def with_graph(batch: Batch) -> float:
        value, *found["treefold"] = session.run(fetches, {x: batch[0]})
        return float(value)

    def with_torch(name: str, affine: Callable[..., Tensor], batch: Batch) -> float:
        with torch.inference_mode(not differentiate):
            h = x = torch.from_numpy(batch[0])
            for _ in range(iterations):
                h = affine(x, h, w).tanh()
            loss = h.square().sum()
        found[name] = torch.autograd.grad(loss, w) if differentiate else []
        return loss.item()

    def gradients(name: str) -> dict[str, Tensor]:
        return {"w": torch.as_tensor(found[name][0])} if differentiate else {}

    steps = {
        "torch": partial(with_torch, "torch", lambda x, h, w: h.mm(w) + x),
        "torch-fused": partial(with_torch, "torch-fused", torch.addmm),
        "treefold": with_graph,
    }
    contenders = {name: Contender(step, partial(gradients, name)) for name, step in steps.items()}
    return contenders, lambda: torch.randn(ROWS, WIDTH).numpy()


class TorchGenerator(nn.Module):
    """The example's generator and its optimiser, with the LSTM as a loop or as torch's kernel."""

    def __init__(self, values: Sequence[np.ndarray], fused: bool) -> None:
        super().__init__()
        embedding, kernel, bias, weights, biases = map(torch.tensor, values)
        self.embedding, self.biases = nn.Parameter(embedding), nn.Parameter(biases)
        self.weights = nn.Parameter(weights)
        self.lstm = (nn.LSTM if fused else nn.LSTMCell)(seqgan.WIDTH, seqgan.WIDTH)
        # Torch orders the gates i, f, j, o. Its second bias, kept fixed, holds the forget bias.
        order = torch.arange(len(bias)).view(4, -1)[[0, 2, 1, 3]].flatten()
        forget = torch.tensor([0.0, 1, 0, 0]).repeat_interleave(seqgan.WIDTH)
        parts = *kernel.T[order].chunk(2, 1), bias[order], forget
        for parameter, part in zip(self.lstm.parameters(), parts, strict=True):
            parameter.requires_grad_(part is not forget).data.copy_(part)
        self.order = order
        self.trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer, self.steps = torch.optim.Adam(self.trained, RATE, fused=True), 0

    def forward(self, tokens: Tensor, rewards: Tensor) -> Tensor:
        shifted = F.pad(tokens[:-1], (0, 0, 1, 0), value=len(self.biases))
        inputs = F.embedding(shifted, self.embedding)
        if isinstance(self.lstm, nn.LSTM):
            outputs, _ = self.lstm(inputs)
        else:
            state = None
            outputs = torch.stack([(state := self.lstm(x, state))[0] for x in inputs])
        logits = torch.addmm(self.biases, outputs.flatten(0, 1), self.weights)
        losses = F.cross_entropy(logits, tokens.flatten(), reduction="none")
        return (losses * rewards.flatten()).mean()

    def step(self, batch: Batch) -> float:
        self.zero_grad()
        self.last = [*map(torch.from_numpy, batch[0])]
        loss = self(*self.last)
        loss.backward()
        # TensorFlow's Adam adds epsilon before the bias correction, and torch's after it.
        self.steps += 1
        self.optimizer.param_groups[0]["eps"] = EPSILON / math.sqrt(1 - 0.999**self.steps)
        self.optimizer.step()
        return loss.item()

    def gradients(self) -> dict[str, Tensor]:
        """Those after the update, so that agreement covers it too, laid out as the example's."""
        found = torch.autograd.grad(self(*self.last), self.trained)
        embedding, biases, weights, from_input, from_state, bias = found
        kernel = torch.cat([from_input, from_state], 1)[self.order].T
        return by_name([embedding, kernel, bias[self.order], weights, biases])


def by_name(gradients: Sequence[Any]) -> dict[str, Tensor]:
    names = "embedding", "kernel", "bias", "weights", "biases"
    return dict(zip(names, map(torch.as_tensor, gradients), strict=True))


def generator_step(words: int, length: int) -> Workload:
    """The loss, its gradients and Adam's update."""
    shape = length, seqgan.BATCH_SIZE
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        generator = seqgan.Generator("generator", words, length)
        inputs = tf.placeholder(tf.int32, shape), tf.placeholder(tf.float32, shape)
        loss = generator.policy_loss(*inputs)
        update = tf.train.AdamOptimizer(RATE, epsilon=EPSILON).minimize(loss)
        gradients = [*map(tf.convert_to_tensor, tf.gradients(loss, generator.variables))]
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    feeds: dict[tf.Tensor, np.ndarray] = {}

    def step(batch: Batch) -> float:
        feeds.update(zip(inputs, batch[0], strict=True))
        return float(session.run([loss, update], feeds)[0])

    contenders = {}
    for name, fused in [("torch", False), ("torch-fused", True)]:
        model = TorchGenerator(session.run(generator.variables), fused)
        contenders[name] = Contender(model.step, model.gradients)
    contenders["treefold"] = Contender(step, lambda: by_name(session.run(gradients, feeds)))
    return contenders, lambda: (torch.randint(words, shape).numpy(), torch.rand(shape).numpy())


def compare(title: str, workload: Workload, steps: int) -> None:
    contenders, draw = workload
    print(f"\n== {title} ==")
    errors = harness.check_agreement(contenders, "torch", [draw()])
    print(f"Results match torch's to {max(errors.values()):.0e}: {', '.join(errors)}", flush=True)
    if steps:
        batches = [[draw()] for _ in range(WARM_UP + steps)]
        # One thread's own time leaves out whatever else the machine is running.
        times = harness.take_turns(contenders, batches, WARM_UP, time.thread_time)
        print(harness.time_table(times, "torch"))
        if "torch-fused" in times:
            print(f"treefold / torch-fused: {harness.ratio(times, 'treefold', 'torch-fused'):.2f}")


def seconds(function: Callable[[], object]) -> float:
    start = time.thread_time()
    function()
    return time.thread_time() - start


def convolutional_step(size: int, channels: int) -> Workload:
    """Two convolutions with pools and a dense layer, by gradient descent on 32 pictures."""
    first, second = (
        nn.Conv2d(3, channels, 3, padding=1),
        nn.Conv2d(channels, 2 * channels, 3, padding=1),
    )
    head = nn.Linear(2 * channels, 10)
    body = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), nn.MaxPool2d(2))
    body = body.to(memory_format=torch.channels_last)  # the faster one
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.01)
    with tf.Graph().as_default():
        x = pictures = tf.placeholder(tf.float32, [None, size, size, 3])
        for layer in (first, second):
            kernel, bias = (
                tf.Variable(layer.weight.detach().permute(2, 3, 1, 0)),
                tf.Variable(layer.bias.detach()),
            )
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME"), bias))
            x = tf.nn.max_pool(x, [1, 2, 2, 1], [1, 2, 2, 1], "VALID")
        weights = tf.Variable(head.weight.detach().T), tf.Variable(head.bias.detach())
        loss = tf.reduce_mean(tf.square(tf.nn.xw_plus_b(tf.reduce_mean(x, [1, 2]), *weights) - 1))
        fetches, session = (
            [loss, tf.train.GradientDescentOptimizer(0.01).minimize(loss)],
            tf.Session(),
        )
        session.run(tf.global_variables_initializer())

    def with_torch(batch: Batch) -> float:
        optimizer.zero_grad()
        total = (
            (head(body(torch.from_numpy(batch[0]).permute(0, 3, 1, 2)).mean((2, 3))) - 1)
            .square()
            .mean()
        )
        total.backward()
        optimizer.step()
        return total.item()

    contenders = {
        "torch": Contender(
            with_torch, lambda: {"kernel": second.weight.detach().permute(2, 3, 1, 0)}
        ),
        "treefold": Contender(
            lambda batch: float(session.run(fetches, {pictures: batch[0]})[0]),
            lambda: {"kernel": torch.from_numpy(session.run(kernel))},
        ),
    }
    return contenders, lambda: torch.randn(32, size, size, 3).numpy()


def trivial_run() -> float:
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [])
        run = partial(session.run, x + 1, {x: 1.0})
        return statistics.median(seconds(run) for _ in range(2000))


def chain(x: tf.Tensor, factor: float, size: int) -> tf.Tensor:
    for _ in range(size):
        x = x * factor
    return x


def loop(x: tf.Tensor, factor: float, size: int) -> tf.Tensor:
    return tf.while_loop(lambda i, _: i < size, lambda i, x: (i + 1, x * factor), (0, x))[1]


def growth(build: Callable[[tf.Tensor, float, int], tf.Tensor], size: int) -> list[float]:
    """Seconds to build, to run with the gradient at first, and to rerun without and with it."""
    factor = 1 + 1 / size  # so that the product neither overflows nor vanishes
    with tf.Graph().as_default(), tf.Session() as session:
        start = time.thread_time()
        x = tf.placeholder(tf.float64, [])
        y = build(x, factor, size)
        forward = partial(session.run, y, {x: 2.0})
        both = partial(session.run, [y, *tf.gradients(y, x)], {x: 2.0})
        times = [time.thread_time() - start, seconds(both)]
        if not np.allclose([forward(), *both()], np.array([2, 2, 1]) * factor**size):
            raise harness.Disagreement(f"the {build.__name__} of {size} is not a power")
        return times + [min(seconds(run) for _ in range(3)) for run in (forward, both)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=30, help="timed for each contender (default: %(default)s)")
    add("--check-only", action="store_true", help="check agreement and measure nothing")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, 1 thread, timed by time.thread_time")
    print("torch: a Python loop, of mm, + and tanh or of nn.LSTMCell")
    print("torch-fused: a Python loop of addmm and tanh, or one call of nn.LSTM")
    steps = 0 if options.check_only else options.steps
    compare("1,000 iterations, forward", small_loop(1000, False), steps)
    compare("1,000 iterations, with gradient", small_loop(1000, True), steps)
    for words, length in [(seqgan.WORDS, seqgan.LENGTH), (5000, 20)]:
        title = f"SeqGAN generator step, {words:,} words, length {length}"
        compare(title, generator_step(words, length), steps)
    for size, channels in [(16, 8), (32, 32)]:
        title = f"Convolutional step, {size} pixels wide, {channels} channels"
        compare(title, convolutional_step(size, channels), steps)
    if options.check_only:
        return

    print("\nRatios of times are medians over pairs of steps on the same input.")
    print(f"\nA trivial run takes {1e3 * trivial_run():.3f} ms.\n")
    rows = [["ms", "build", "first run, with gradient", "forward", "with gradient"]]
    for build, size in [(chain, 1000), (chain, 10_000), (loop, 10_000), (loop, 100_000)]:
        cells = (f"{1e3 * t:.1f}" for t in growth(build, size))
        rows.append([f"{build.__name__} of {size:,}", *cells])
    print(harness.table(rows))


if __name__ == "__main__":
    main()
