"""Tell the lanes of a road apart, by pulling the embeddings of each lane's pixels together.

The loss is the discriminative loss (De Brabandere et al., 2017) as LaneNet uses it (Neven et al.,
2018), written with TensorFlow 1's API. It needs neither the number of lanes nor an order for them.
The roads are synthetic, and a small encoder and decoder sees their markings and coordinates.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import treefold.graph as tf

BATCH_SIZE = 4
HEIGHT, WIDTH = 32, 96
SLOTS = np.linspace(-0.8, 0.8, 5)  # where a lane may meet the bottom edge
PULL_MARGIN, PUSH_MARGIN = 0.5, 3.0


class Roads(NamedTuple):
    features: np.ndarray  # float[roads, HEIGHT, WIDTH, 3]
    labels: np.ndarray  # int[roads, HEIGHT, WIDTH]: 0 off the lanes, which are numbered at random


def generate(rng: np.random.Generator, count: int) -> Roads:
    y, x = np.meshgrid(np.linspace(1, 0, HEIGHT), np.linspace(-1, 1, WIDTH), indexing="ij")
    features, labels = [], np.zeros((count, HEIGHT, WIDTH), np.int32)
    for road in labels:
        bend = rng.uniform(-0.5, 0.5)
        for label, slot in enumerate(rng.permutation(SLOTS)[: rng.integers(2, 6)], start=1):
            centre = (slot + rng.uniform(-0.04, 0.04)) * (1 - 0.6 * y) + bend * y**2
            road[abs(x - centre) < 0.025] = label
        features.append(np.stack([x, y, (road > 0) + rng.normal(0, 0.1, x.shape)], -1))
    return Roads(np.stack(features), labels)


def embed(features: tf.Tensor) -> tf.Tensor:
    """Two numbers for each pixel, so that they can be plotted as they are."""
    levels = [tf.layers.conv2d(features, 8, 3, padding="same", activation=tf.nn.elu)]
    for channels in (16, 24, 32):
        smaller = tf.nn.max_pool(levels[-1], [1, 2, 2, 1], [1, 2, 2, 1], "SAME")
        levels.append(tf.layers.conv2d(smaller, channels, 3, padding="same", activation=tf.nn.elu))
    x = levels.pop()
    for level in reversed(levels):
        x = tf.nn.elu(level + tf.layers.conv2d_transpose(x, level.shape[3], 2, 2))
    return tf.layers.dense(x, 2)


def length(vectors: tf.Tensor) -> tf.Tensor:
    # The gradient of tf.norm is NaN at zero, which is where a lane of one pixel has its mean.
    return tf.sqrt(tf.reduce_sum(tf.square(vectors), -1) + 1e-12)


def mean(values: tf.Tensor) -> tf.Tensor:
    """Zero for no values, as a road may have no lane or no pair of lanes."""
    return tf.reduce_sum(values) / tf.to_float(tf.maximum(tf.size(values), 1))


def road_loss(embeddings: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Pull pixels to within a margin of their lane's mean, and push the means apart."""
    points = tf.boolean_mask(embeddings, labels > 0)
    lanes, lane_of, sizes = tf.unique_with_counts(tf.boolean_mask(labels, labels > 0))
    count, sizes = tf.size(lanes), tf.to_float(sizes)
    means = tf.unsorted_segment_sum(points, lane_of, count) / sizes[:, None]

    stray = tf.clip_by_value(length(points - tf.gather(means, lane_of)) - PULL_MARGIN, 0, np.inf)
    pull = mean(tf.unsorted_segment_sum(tf.square(stray), lane_of, count) / sizes)

    gaps = tf.tile(means[:, None], [1, count, 1]) - means
    gaps = tf.boolean_mask(gaps, tf.not_equal(lanes[:, None], lanes))
    push = mean(tf.square(tf.clip_by_value(PUSH_MARGIN - length(gaps), 0, np.inf)))
    return pull + push + 0.001 * mean(length(means))


def discriminative_loss(embeddings: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The mean over a batch. Roads differ in their numbers of lanes, so each is taken alone."""
    count = tf.shape(labels)[0]

    def step(i: tf.Tensor, losses: tf.TensorArray) -> tuple[Any, ...]:
        return i + 1, losses.write(i, road_loss(embeddings[i], labels[i]))

    _, losses = tf.while_loop(lambda i, _: i < count, step, (0, tf.TensorArray(tf.float32, count)))
    return tf.reduce_mean(losses.stack())


def accuracy(embeddings: np.ndarray, labels: np.ndarray) -> float:
    """The share of lane pixels that are nearer to their own lane's mean than to any other's."""
    right = []
    for road, label in zip(embeddings, labels, strict=True):
        points = road[label > 0]
        lanes, lane_of = np.unique(label[label > 0], return_inverse=True)
        means = np.stack([road[label == lane].mean(0) for lane in lanes])
        right.append(np.linalg.norm(points[:, None] - means, axis=-1).argmin(1) == lane_of)
    return float(np.concatenate(right).mean())


def train(held_out: Roads, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The held-out roads' embeddings, before and after."""
    features = tf.placeholder(tf.float32, [None, HEIGHT, WIDTH, 3])
    labels = tf.placeholder(tf.int32, [None, HEIGHT, WIDTH])
    embeddings = embed(features)
    loss = discriminative_loss(embeddings, labels)
    rate = tf.placeholder(tf.float32, [])
    update = tf.train.AdamOptimizer(rate).minimize(loss)

    with tf.Session() as session:

        def report(step: int) -> np.ndarray:
            feeds = {features: held_out.features, labels: held_out.labels}
            value, points = session.run([loss, embeddings], feeds)
            share = accuracy(points, held_out.labels)
            print(f"step {step}: held-out loss {value:.3f}, {share:.1%} of pixels in their cluster")
            return points

        session.run(tf.global_variables_initializer())
        before = after = report(0)
        for step in range(1, steps + 1):
            roads, decayed = generate(rng, BATCH_SIZE), 0.01 * (1 - (step - 1) / steps)
            session.run(update, {features: roads.features, labels: roads.labels, rate: decayed})
            if step % 100 == 0 or step == steps:
                after = report(step)
    return before, after


def plot(path: Path, labels: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """Draw one road, and its lane pixels' embeddings in the same colours."""
    from matplotlib.figure import Figure  # needed for nothing else

    figure = Figure(figsize=(12, 4), layout="constrained")
    road, *panels = figure.subplots(1, 3)
    on, colours = labels > 0, {"cmap": "tab10", "vmin": 0.5, "vmax": 10.5}
    road.imshow(np.ma.masked_where(~on, labels), aspect="auto", **colours)
    road.set(title="A held-out road", xticks=[], yticks=[])
    for panel, when, points in zip(panels, ["before", "after"], [before, after], strict=True):
        panel.scatter(*points[on].T, c=labels[on], s=8, **colours)
        panel.set_title(f"Pixel embeddings {when} training")
        panel.set_aspect("equal", adjustable="datalim")
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--steps", type=int, default=500, help=default)
    add("--plot", type=Path, metavar="PATH", help="write a before-and-after picture here")
    add("--seed", type=int, default=0, help=default)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent} to write the plot in")

    torch.set_num_threads(1)  # the steps are too small to gain from more
    rng = np.random.default_rng(args.seed)
    held_out = generate(rng, 32)
    with tf.Graph().as_default():
        tf.set_random_seed(args.seed)
        before, after = train(held_out, args.steps, rng)
    if args.plot:
        busiest = held_out.labels.max((1, 2)).argmax()
        plot(args.plot, held_out.labels[busiest], before[busiest], after[busiest])


if __name__ == "__main__":
    main()
