"""Random blocks agree with a naive interpreter, in values, metric order and gradients."""

import pickle

import torch
from random_blocks import WIDTH, Maker
from torch.testing import assert_close

import treefold as td
import treefold.graph as tf
from treefold.graph._state.foreign import borrow, parameter_of


def uneven(rows):
    return torch.arange(rows * WIDTH).cos().view(rows, WIDTH)


def test_a_random_block_agrees_with_its_interpreter_in_both_worlds(seed, sess, options):
    maker = Maker(seed, branches=seed % 2)
    block, meaning, example = maker.leaf(3)
    examples = [example() for _ in range(4)]
    model = td.Compiler.create(
        block >> td.AllOf(td.Identity(), td.Metric("seen")), fuse=options["fuse"]
    )
    sess.run(tf.global_variables_initializer())
    maker.values = list(map(parameter_of, maker.variables))
    modules = [*maker.linear.parameters(), *maker.mix.parameters()]

    def outcome(output, seen):
        loss = sum((x * uneven(len(x))).sum() for x in (output, seen))
        loss = loss + 0 * sum(x.sum() for x in maker.values + modules)
        return [output, seen, *torch.autograd.grad(loss, maker.values + modules)]

    outputs, seen = [], []
    for x in examples:
        outputs.append(meaning(x, seen))
        seen.append(outputs[-1])
    expected = outcome(torch.stack(outputs), torch.stack(seen))

    batches = [examples] + [
        pickle.loads(pickle.dumps([*map(model.weave, examples)])) for _ in range(1 - seed % 2)
    ]
    for batch in batches:
        (output, _), metrics = model(batch)
        assert_close(outcome(output, metrics["seen"]), expected, atol=1e-4, rtol=1e-4)
        streamed = list(model.stream(batch, max_examples=2))
        assert_close(torch.stack([x[0][0] for x in streamed]), output, atol=1e-4, rtol=1e-4)
        assert_close(torch.cat([x[1]["seen"] for x in streamed]), expected[1], atol=1e-4, rtol=1e-4)

    ys = [model.output_tensors[0], model.metric_tensors["seen"]]
    xs = maker.variables + list(map(borrow, modules))
    gradients = tf.gradients(ys, xs, [uneven(len(x)).numpy() for x in expected[:2]])
    fetches = ys + [
        tf.zeros_like(x) if g is None else g for g, x in zip(gradients, xs, strict=True)
    ]
    found = sess.run(fetches, model.build_feed_dict(examples, batch_size=3))
    assert_close(list(map(torch.tensor, found)), expected, atol=1e-4, rtol=1e-4)
