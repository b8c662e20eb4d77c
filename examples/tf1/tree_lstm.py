"""A TreeLSTM that evaluates logic, written as for TensorFlow Fold. Kill it, and it resumes.

python -m treefold.compat examples/tf1/tree_lstm.py --logdir runs/tree
"""

import random

import tensorflow as tf
import tensorflow_fold as td

flags = tf.app.flags
flags.DEFINE_string("logdir", "runs/tree", "For checkpoints and summaries.")
flags.DEFINE_integer("steps", 400, "The global step to stop at.")
flags.DEFINE_integer("units", 16, "The size of a state.")
flags.DEFINE_float("save_secs", 5, "Between checkpoints.")
FLAGS = flags.FLAGS


def formula(depth):
    """A bit, or the NAND of two formulas; and its value."""
    if not depth or random.random() < 0.2:
        bit = random.randrange(2)
        return bit, bit
    (left, a), (right, b) = formula(depth - 1), formula(depth - 1)
    return (left, right), 1 - a * b


def combine(left, right, scope=None):
    (left_c, left_h), (right_c, right_h) = left, right
    gates = tf.contrib.layers.linear(tf.concat([left_h, right_h], 1), 5 * FLAGS.units, scope=scope)
    i, j, left_f, right_f, o = tf.split(gates, 5, axis=1)
    c = left_c * tf.sigmoid(left_f) + right_c * tf.sigmoid(right_f) + tf.sigmoid(i) * tf.tanh(j)
    return c, tf.tanh(c) * tf.sigmoid(o)


def build():
    subtree = td.ForwardDeclaration(td.PyObjectType(), (FLAGS.units, FLAGS.units))
    leaf = td.Scalar("int32") >> td.AllOf(
        td.Embedding(2, FLAGS.units), td.Embedding(2, FLAGS.units)
    )
    pair = td.Record((subtree(), subtree())) >> td.ScopedLayer(combine, "tree_lstm")
    tree = td.OneOf(type, {int: leaf, tuple: pair})
    subtree.resolve_to(tree)
    logits = tree >> td.GetItem(1) >> td.FC(2, activation=None)
    return td.Compiler.create((logits, td.Scalar("int32")))


def main(_):
    tf.logging.set_verbosity(tf.logging.INFO)
    compiler = build()
    logits, labels = compiler.output_tensors
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    accuracy = tf.reduce_mean(tf.to_float(tf.equal(tf.to_int32(tf.argmax(logits, 1)), labels)))
    global_step = tf.train.get_or_create_global_step()
    train_op = tf.train.AdamOptimizer(0.01).minimize(tf.reduce_mean(losses), global_step)
    summary_op = tf.summary.scalar("accuracy", accuracy)

    sv = tf.train.Supervisor(logdir=FLAGS.logdir, summary_op=None, save_model_secs=FLAGS.save_secs)
    sess = sv.prepare_or_wait_for_session()
    done = sess.run(global_step)
    tf.logging.info("starting at step %d", done)
    for step in range(done + 1, FLAGS.steps + 1):
        feed = compiler.build_feed_dict([formula(3) for _ in range(32)])
        _, share, summary = sess.run([train_op, accuracy, summary_op], feed)
        if step % 50 == 0:
            sv.summary_writer.add_summary(summary, step)
            tf.logging.info("step %d: accuracy %.3f", step, share)
    sv.saver.save(sess, sv.save_path, global_step=global_step)
    sv.stop()


if __name__ == "__main__":
    tf.app.run()
