"""Learn to add up a list of numbers, by reducing it with a small network in place of +.

The network only ever sees the total of a whole list, and has to find out for itself what to do with
a pair. The task is from TensorFlow Fold's quick start, and runs in a session as it did there.
"""

import random
import statistics
from collections.abc import Sequence

from common import start

import treefold as td
import treefold.graph as tf

BATCH_SIZE = 100
HELD_OUT = 1000


def generate(rng: random.Random) -> list[float]:
    return [rng.random() for _ in range(rng.randint(1, 9))]


def learned_sum() -> td.Block:
    # Reduce wants back the type that it gave, a scalar, and FC(1) gives a vector of one.
    squeeze = td.Function(lambda x: tf.squeeze(x, [1]))
    # With FC's default ReLU, an output that starts out negative would never get a gradient.
    combine = td.Concat() >> td.FC(20) >> td.FC(1, activation=None) >> squeeze
    return td.Map(td.Scalar()) >> td.Reduce(combine)


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, steps=(2000, "batches to train on"))
    rng = random.Random(args.seed)
    tf.reset_default_graph()
    tf.set_random_seed(args.seed)
    session = tf.InteractiveSession()

    model = learned_sum()
    compiler = td.Compiler.create((model, td.Scalar()))  # an example is (list, total)
    estimate, total = compiler.output_tensors
    loss = tf.nn.l2_loss(estimate - total)  # half the sum of squares, so it grows with the batch
    train = tf.train.AdamOptimizer().minimize(loss)
    session.run(tf.global_variables_initializer())

    lists = [generate(rng) for _ in range(HELD_OUT)]
    held_out = compiler.build_feed_dict((x, sum(x)) for x in lists)  # built once, fed many times
    guess = statistics.fmean((sum(x) - len(x) / 2) ** 2 for x in lists) * HELD_OUT / 2
    print(f"{HELD_OUT:,} lists held out\nguessing half the length: L2 loss {guess:.3f}")
    for step in range(1, args.steps + 1):
        lists = [generate(rng) for _ in range(BATCH_SIZE)]
        session.run(train, compiler.build_feed_dict((x, sum(x)) for x in lists))
        if step % 500 == 0 or step == args.steps:
            print(f"step {step}: held-out L2 loss {loss.eval(held_out):.3f}", flush=True)
    print(f"1 + 1 = {model.eval([1, 1]):.3f}")
    session.close()


if __name__ == "__main__":
    main()
