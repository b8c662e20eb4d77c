"""Random well-typed blocks, each beside a naive interpreter and a maker of examples.

An interpreter takes a value and a list to which it appends metric values.
"""

import random
from collections import namedtuple
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import treefold as td
import treefold.graph as tf

WIDTH = 2
Part = namedtuple("Part", "block meaning example", defaults=[None])


class Maker:
    def __init__(self, seed, branches=True):
        self.rng, self.branches = random.Random(seed), branches
        self.linear, self.mix = nn.Linear(WIDTH, WIDTH), nn.Bilinear(WIDTH, WIDTH, WIDTH)
        self.fc = td.FC(WIDTH, activation=tf.tanh).set_input_type(WIDTH)
        self.fc.create_variables()
        self.start = tf.Variable(np.array([0.5, -0.25], "f"))
        self.variables = [self.fc.weights, self.fc.bias, self.start]
        self.values = None  # of the variables, as torch tensors

    def vector(self):
        return [self.rng.uniform(-1, 1) for _ in range(WIDTH)]

    def unary(self, depth):
        """From a vector to a vector."""
        kinds = ["module", "fc", "metric", "graph"] + ["pipe", "wired"] * (depth > 0)
        kinds += ["cond", "while"] * (depth > 0 and self.branches)
        kind = self.rng.choice(kinds)
        if kind == "module":
            return Part(td.convert_to_block(self.linear), lambda x, _: self.linear(x))
        if kind == "fc":
            return Part(
                td.Function(self.fc), lambda x, _: (x @ self.values[0] + self.values[1]).tanh()
            )
        if kind == "graph":
            block = td.Function(lambda x: torch.sin(tf.sigmoid(x) * self.start))
            return Part(block, lambda x, _: (x.sigmoid() * self.values[2]).sin())
        if kind == "metric":
            block = td.AllOf(td.Metric("seen"), td.Identity()) >> td.GetItem(1)
            return Part(block, lambda x, seen: seen.append(x) or x)
        (a, f, _), (b, g, _) = self.unary(depth - 1), self.unary(depth - 1)
        positive = td.Function(lambda x: x[:, 0] > 0.01)
        if kind == "pipe":
            return Part(a >> b >> a, lambda x, m: f(g(f(x, m), m), m))
        if kind == "cond":
            return Part(td.Cond(positive, a, b), lambda x, m: (f if x[0] > 0.01 else g)(x, m))
        if kind == "while":

            def loop(x, m):
                for _ in range(2):
                    if not x[0] > 0.01:
                        break
                    x = f(x, m)
                return x

            return Part(td.While(positive, a, max_iterations=2), loop)
        wired, (c, h, _) = td.Composition(), self.binary(depth - 1)
        with wired.scope():
            td.Metric("seen").reads(a)
            wired.output.reads(c.reads(b.reads(wired.input), a.reads(wired.input)))

        def composed(x, m):
            result = h((g(x, m), last := f(x, m)), m)
            m.append(last)
            return result

        return Part(wired, composed)

    def binary(self, depth):
        after, f, _ = self.unary(depth)
        if self.rng.random() < 0.5:
            return Part(td.Function(self.mix) >> after, lambda p, m: f(self.mix(*p), m))
        block = td.Concat() >> td.Function(lambda x: x[:, :WIDTH] - 0.5 * x[:, WIDTH:]) >> after
        return Part(block, lambda p, m: f(p[0] - 0.5 * p[1], m))

    def sequence(self, depth):
        """From a Python object to a sequence of vectors."""
        item, f, example = self.leaf(depth)
        block = td.Map(item)

        def mapped(xs, m):
            return [f(x, m) for x in xs]

        def examples():
            return [example() for _ in range(self.rng.randrange(5))]

        (pair, g, _), kind = (
            self.binary(0),
            self.rng.choice(["map", "ngrams", "rnn", "zip", "slice"]),
        )

        def meaning(xs, m):
            xs = mapped(xs, m)
            if kind == "ngrams":
                return [g(p, m) for p in pairwise(xs)]
            if kind == "zip":
                total = sum(xs, torch.zeros(WIDTH))
                return [g((x, total), m) for x in xs]
            if kind == "rnn":
                states = [self.values[2]]
                for x in xs:
                    states.append(g((x, states[-1]), m))
                return states[1:]
            return xs[::-2] if kind == "slice" else xs

        after = {
            "map": td.Identity,
            "ngrams": lambda: td.NGrams(2) >> td.Map(pair),
            "zip": lambda: td.AllOf(td.Identity(), td.Sum() >> td.Broadcast()) >> td.ZipWith(pair),
            "rnn": lambda: (
                td.RNN(pair >> td.AllOf(td.Identity(), td.Identity()), self.start) >> td.GetItem(0)
            ),
            "slice": lambda: td.Slice(step=-2),
        }[kind]()
        return Part(block >> after, meaning, examples)

    def leaf(self, depth):
        """From a Python object to a vector."""
        rng, zero = self.rng, torch.zeros(WIDTH)
        if depth == 0:
            if rng.random() < 0.3:
                return Part(
                    td.OneHot(WIDTH), lambda x, _: torch.eye(WIDTH)[x], lambda: rng.randrange(WIDTH)
                )
            return Part(td.Vector(WIDTH), lambda x, _: torch.tensor(x), self.vector)
        kind = rng.choice(["pipe", "record", "optional", "fold", "reduce", "pool", "tree"])
        pair, g, _ = self.binary(depth - 1)
        if kind in ("fold", "reduce", "pool"):
            items, f, example = self.sequence(depth - 1)
            how = rng.choice(["Sum", "Mean", "Min", "Max"])

            def walk(x, m):
                xs = f(x, m)
                if kind == "fold":
                    state = self.values[2]
                    for x in xs:
                        state = g((state, x), m)
                    return state
                if kind == "pool" and xs:
                    pooled = getattr(torch.stack(xs), how.lower())(0)
                    return pooled.values if how in ("Min", "Max") else pooled
                while len(xs) > 1:
                    xs = [
                        g(xs[i : i + 2], m) if xs[i + 1 :] else xs[i] for i in range(0, len(xs), 2)
                    ]
                return xs[0] if xs else zero

            last = {"fold": lambda: td.Fold(pair, self.start), "reduce": lambda: td.Reduce(pair)}
            return Part(items >> last.get(kind, getattr(td, how))(), walk, example)
        a, f, example = self.leaf(depth - 1)
        if kind == "pipe":
            after, h, _ = self.unary(depth)
            return Part(a >> after, lambda x, m: h(f(x, m), m), example)
        if kind == "optional":
            return Part(
                td.GetItem(0) >> td.Optional(td.GetItem(0) >> a),
                lambda x, m: zero if x[0] is None else f(x[0][0], m),
                lambda: [[example()] if rng.random() < 0.7 else None],
            )
        if kind == "record":
            b, h, other = self.leaf(depth - 1)
            return Part(
                {"z": a, "a": b} >> pair,
                lambda x, m: g((h(x["a"], m), f(x["z"], m)), m),
                lambda: {"z": example(), "a": other()},
            )
        subtree = td.ForwardDeclaration()
        tree = td.OneOf(len, {1: td.GetItem(0) >> a, 2: (subtree(), subtree()) >> pair})
        subtree.resolve_to(tree)

        def encode(x, m):
            return f(x[0], m) if len(x) == 1 else g([encode(y, m) for y in x], m)

        def grow(room=3):
            return [grow(room - 1), grow(room - 1)] if room and rng.random() < 0.5 else [example()]

        return Part(tree, encode, grow)
