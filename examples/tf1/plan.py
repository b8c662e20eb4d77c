"""Learn whether a list rises, with one of TensorFlow Fold's plans. Kill it, and it resumes.

python -m treefold.compat examples/tf1/plan.py --logdir_base runs --epochs 10
python -m treefold.compat examples/tf1/plan.py --logdir_base runs --mode eval --eval_interval_secs 0
python -m treefold.compat examples/tf1/plan.py --logdir_base runs --mode infer --truncate_examples 5
"""

import random

import tensorflow as tf
import tensorflow_fold.public.blocks as td

td.define_plan_flags(default_plan_name="rises")
tf.flags.DEFINE_integer("units", 16, "The size of the state.")
tf.flags.FLAGS.set_default("optimizer_spec", "optimizer=adam,learning_rate=0.02")


def examples(count, seed):
    """Lists of digits, and whether the last is larger than the first."""
    rng = random.Random(seed)
    lists = [rng.choices(range(10), k=rng.randint(2, 6)) for _ in range(count)]
    return [(digits, int(digits[-1] > digits[0])) for digits in lists]


def setup_plan(plan):
    cell = td.ScopedLayer(tf.contrib.rnn.GRUCell(tf.flags.FLAGS.units), "cell")
    state = td.Map(td.OneHot(10)) >> td.RNN(cell) >> td.GetItem(1)
    plan.compiler = td.Compiler.create((state >> td.FC(2, activation=None), td.Scalar("int64")))
    logits, labels = plan.compiler.output_tensors
    guesses = tf.argmax(logits, 1)
    plan.examples = examples(1000, plan.mode)
    if plan.mode == plan.mode_keys.INFER:
        plan.key_fn, plan.outputs = lambda example: example[0], [guesses]
        return
    plan.losses["entropy"] = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=labels, logits=logits
    )
    plan.metrics["accuracy"] = tf.reduce_mean(tf.to_float(tf.equal(guesses, labels)))
    if plan.mode == plan.mode_keys.TRAIN:
        plan.dev_examples = examples(200, "dev")


def main(_):
    td.Plan.create_from_flags(setup_plan).run()


if __name__ == "__main__":
    tf.app.run()
