"""Random programs with nested control flow agree with plain torch, in values and gradients."""

import random

import numpy as np
import torch
from numpy.testing import assert_allclose

import treefold.graph as tf

ROWS, WIDTH = 3, 2


def draw(rng, depth, names):
    """An expression for a vector, over `names` variables that are numbered from 0."""
    if depth == 0 or rng.random() < 0.1:
        return "name", rng.randrange(names)

    def part(more=0):
        return draw(rng, depth - 1, names + more)

    kind = rng.choice(["unary", "binary", "binary", "row", "cond", "while", "array", "map", "scan"])
    match kind:
        case "unary":
            return kind, rng.choice(["tanh", "flip", "stop", "softmax", "mix", "same"]), part()
        case "binary":
            return kind, rng.choice(["add", "subtract", "multiply", "maximum"]), part(), part()
        case "row":
            return kind, rng.randrange(ROWS), part()
        case "cond":
            return kind, part(), part(), part()
        case "while":
            return kind, rng.randrange(4), part(), part(), part(2), part(2)
        case "array":
            return kind, rng.randrange(1, 4), part(), part(1)
        case "map":
            return kind, part(1)
    return kind, rng.random() < 0.5, part(), part(2)


def in_graph(e, env, table):
    def go(e, *more):
        return in_graph(e, [*env, *more], table)

    match e:
        case "name", index:
            return tf.convert_to_tensor(env[index])
        case "unary", name, x:
            return {
                "tanh": tf.tanh,
                "flip": lambda x: x[::-1],
                "stop": tf.stop_gradient,
                "softmax": tf.nn.softmax,
                "mix": lambda x: (x[None] @ table[:WIDTH])[0],
                "same": tf.identity,
            }[name](go(x))
        case "binary", name, x, y:
            return getattr(tf, name)(go(x), go(y))
        case "row", index, x:
            return tf.gather(table, index) * go(x)
        case "cond", test, yes, no:
            return tf.cond(tf.reduce_sum(go(test)) > 0.1, lambda: go(yes), lambda: go(no))
        case "while", count, a, b, next_a, next_b:
            return tf.while_loop(
                lambda i, a, b: i < count,
                lambda i, a, b: (i + 1, tf.tanh(go(next_a, a, b)), tf.tanh(go(next_b, a, b))),
                (0, go(a), go(b)),
            )[1]
        case "array", count, first, following:

            def body(i, array):
                return i + 1, array.write(i, tf.tanh(go(following, array.read(i - 1))))

            array = tf.TensorArray(tf.float64, 0, True, False).write(0, go(first))
            _, array = tf.while_loop(lambda i, _: i < count, body, (1, array))
            return tf.reduce_mean(array.stack(), 0)
        case "map", x:
            return tf.reduce_mean(tf.map_fn(lambda row: go(x, row), table), 0)
        case "scan", reverse, first, x:
            states = tf.scan(
                lambda s, row: tf.tanh(go(x, s, row)), table, go(first), reverse=reverse
            )
            return states[0] - states[1]


def in_torch(e, env, table):
    def go(e, *more):
        return in_torch(e, [*env, *more], table)

    match e:
        case "name", index:
            return env[index]
        case "unary", name, x:
            return {
                "tanh": torch.tanh,
                "flip": lambda x: x.flip(0),
                "stop": torch.detach,
                "softmax": lambda x: x.softmax(0),
                "mix": lambda x: (x[None] @ table[:WIDTH])[0],
                "same": lambda x: x,
            }[name](go(x))
        case "binary", "maximum", x, y:
            return torch.where((a := go(x)) >= (b := go(y)), a, b)
        case "binary", name, x, y:
            return getattr(torch, name)(go(x), go(y))
        case "row", index, x:
            return table[index] * go(x)
        case "cond", test, yes, no:
            return go(yes if go(test).sum() > 0.1 else no)
        case "while", count, a, b, next_a, next_b:
            a, b = go(a), go(b)
            for _ in range(count):
                a, b = go(next_a, a, b).tanh(), go(next_b, a, b).tanh()
            return a
        case "array", count, first, following:
            items = [go(first)]
            while len(items) < count:
                items.append(go(following, items[-1]).tanh())
            return torch.stack(items).mean(0)
        case "map", x:
            return torch.stack([go(x, row) for row in table]).mean(0)
        case "scan", reverse, first, x:
            state, states = go(first), {}
            for i in sorted(range(ROWS), reverse=reverse):
                state = states[i] = go(x, state, table[i]).tanh()
            return states[0] - states[1]


def test_a_random_graph_agrees_with_torch(seed, sess):
    program, numbers = draw(random.Random(seed), 4, 3), np.random.default_rng(seed)
    values = [numbers.normal(size=shape) for shape in [WIDTH, WIDTH, WIDTH, (ROWS, WIDTH)]]
    weights = numbers.normal(size=WIDTH)

    *env, table = leaves = [torch.tensor(x, requires_grad=True) for x in values]
    expected = in_torch(program, env, table)
    loss = expected @ torch.tensor(weights) + 0 * sum(x.sum() ** 2 for x in leaves)
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    second = torch.autograd.grad(sum((g * g).sum() for g in first), leaves)

    fed = tf.placeholder(tf.float64, [None if seed % 2 else WIDTH])
    loose = tf.placeholder_with_default(values[0], [WIDTH]) * 0 + fed
    *env, table = leaves = [loose, tf.constant(values[1]), *map(tf.Variable, values[2:])]

    def dense(ys, grad_ys=None):
        pairs = zip(tf.gradients(ys, leaves, grad_ys), leaves, strict=True)
        return [tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in pairs]

    actual = in_graph(program, env, table)
    gradients = dense(actual, weights)
    again = dense([g * g for g in gradients])
    sess.run(tf.global_variables_initializer())
    found = sess.run([actual, *gradients, *again], {fed: values[0]})
    for got, want in zip(found, [expected, *first, *second], strict=True):
        assert_allclose(got, want.detach(), rtol=1e-7, atol=1e-10)
