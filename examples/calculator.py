"""Learn the last digit of an arithmetic expression, on Loom, the layer below blocks.

Each operator is a small network from two vectors to one. A weaver records the calls that a tree
needs, and the loom runs those of many trees together. Only the final answer is ever given, and the
test is on expressions that are longer than any in training.
"""

import operator
import random
from collections import Counter
from collections.abc import Sequence

from common import start

import treefold as td
import treefold.graph as tf
from treefold import loom

BATCH_SIZE = 100
HELD_OUT = 1000
WIDTH = 32
OPERATORS = {"plus": operator.add, "minus": operator.sub, "times": operator.mul}
TRAINING_SIZES, HELD_OUT_SIZE = range(4), 10  # operators in an expression
VECTOR = loom.TypeShape("float32", (WIDTH,))

Expression = int | tuple[str, "Expression", "Expression"]


def generate(rng: random.Random, size: int) -> Expression:
    if size == 0:
        return rng.randrange(10)
    left = rng.randrange(size)
    return rng.choice([*OPERATORS]), generate(rng, left), generate(rng, size - 1 - left)


def calculate(expression: Expression) -> int:
    """The value modulo 10, so that 2 - 5 is 7."""
    if isinstance(expression, int):
        return expression
    name, left, right = expression
    return OPERATORS[name](calculate(left), calculate(right)) % 10


class Operator(loom.LoomOp):
    def __init__(self) -> None:
        super().__init__([VECTOR, VECTOR], [VECTOR])
        self.hidden, self.output = td.FC(8 * WIDTH), td.FC(WIDTH, activation=tf.tanh)

    def instantiate_batch(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return [self.output(self.hidden(tf.concat(inputs, 1)))]


class Calculator:
    def __init__(self) -> None:
        digits = tf.Variable(tf.random_uniform([10, WIDTH], -1, 1))
        ops = {name: Operator() for name in OPERATORS}
        self.loom = loom.Loom(named_ops=ops, batch_inputs={VECTOR: digits})
        self.answers = tf.placeholder(tf.int64, [None])
        # A result is scored by its likeness to each digit, so it learns to stand in for that digit.
        self.scores = tf.matmul(self.loom.output_tensor(VECTOR), digits, transpose_b=True)

    def feed(self, expressions: Sequence[Expression]) -> dict[tf.Tensor, object]:
        weaver = self.loom.make_weaver()

        def weave(expression: Expression) -> int:
            if isinstance(expression, int):
                return weaver.batch_input(VECTOR, expression)
            name, left, right = expression
            return weaver.op(name, [weave(left), weave(right)])[0]

        feed = weaver.build_feed_dict([weave(x) for x in expressions])
        return feed | {self.answers: [calculate(x) for x in expressions]}


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, steps=(1500, "batches to train on"))
    rng = random.Random(args.seed)
    held_out = [generate(rng, HELD_OUT_SIZE) for _ in range(HELD_OUT)]
    commonest = max(Counter(map(calculate, held_out)).values()) / HELD_OUT
    print(f"training on up to {max(TRAINING_SIZES)} operators, testing on {HELD_OUT_SIZE}")
    print(f"always the commonest digit: accuracy {commonest:.1%}", flush=True)

    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(args.seed)
        model = Calculator()
        scores, answers = model.scores, model.answers
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=answers, logits=scores)
        train = tf.train.AdamOptimizer(0.003).minimize(tf.reduce_mean(losses))
        accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(scores, 1), answers), tf.float32))
        session.run(tf.global_variables_initializer())

        test = model.feed(held_out)
        for step in range(1, args.steps + 1):
            batch = [generate(rng, rng.choice(TRAINING_SIZES)) for _ in range(BATCH_SIZE)]
            session.run(train, model.feed(batch))
            if step % 250 == 0 or step == args.steps:
                print(f"step {step}: held-out accuracy {accuracy.eval(test):.1%}", flush=True)


if __name__ == "__main__":
    main()
