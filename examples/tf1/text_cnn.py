"""A convolutional text classifier, written as for TensorFlow 1. Kill it, and it resumes.

python -m treefold.compat examples/tf1/text_cnn.py --logdir runs/cnn

A made-up sentence is positive if some word in it is followed by the next in the vocabulary.
"""

import numpy as np
import tensorflow as tf

tf.flags.DEFINE_string("logdir", "runs/cnn", "For checkpoints and summaries.")
tf.flags.DEFINE_string("filter_sizes", "2,3", "The words that each filter spans.")
tf.flags.DEFINE_integer("steps", 1000, "The global step to stop at.")
tf.flags.DEFINE_float("keep_prob", 0.9, "For dropout.")
tf.flags.DEFINE_float("save_secs", 5, "Between checkpoints.")
FLAGS = tf.flags.FLAGS
WORDS, LENGTH, WIDTH, FILTERS = 12, 10, 16, 32


def sentences(count):
    words = np.random.randint(WORDS, size=(count, LENGTH))
    return words, (np.diff(words) == 1).any(1)


def classify(words, keep_prob):
    table = tf.get_variable("embedding", [WORDS, WIDTH])
    picture = tf.expand_dims(tf.nn.embedding_lookup(table, words), -1)
    peaks = []
    for span in map(int, FLAGS.filter_sizes.split(",")):
        with tf.variable_scope(f"span_{span}"):
            xavier = tf.contrib.layers.xavier_initializer()
            kernel = tf.get_variable("W", [span, WIDTH, 1, FILTERS], initializer=xavier)
            bias = tf.Variable(tf.constant(0.1, shape=[FILTERS]), name="b")
            found = tf.nn.conv2d(picture, kernel, strides=[1, 1, 1, 1], padding="VALID")
            found = tf.nn.relu(tf.nn.bias_add(found, bias))
            peaks.append(tf.nn.max_pool(found, [1, LENGTH - span + 1, 1, 1], [1, 1, 1, 1], "VALID"))
    features = tf.nn.dropout(tf.contrib.layers.flatten(tf.concat(peaks, 3)), keep_prob)
    return tf.contrib.layers.fully_connected(features, 2, activation_fn=None)


def main(_):
    tf.logging.set_verbosity(tf.logging.INFO)
    words, labels = tf.placeholder(tf.int32, [None, LENGTH]), tf.placeholder(tf.int32, [None])
    keep_prob = tf.placeholder(tf.float32, [])
    logits = classify(words, keep_prob)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    accuracy = tf.reduce_mean(tf.to_float(tf.nn.in_top_k(logits, labels, 1)))
    global_step = tf.Variable(0, name="global_step", trainable=False)
    rate = tf.train.exponential_decay(0.01, global_step, 1000, 0.5)
    train_op = tf.train.AdamOptimizer(rate).minimize(tf.reduce_mean(losses), global_step)
    tf.summary.scalar("accuracy", accuracy)
    tf.summary.histogram("losses", losses)
    summaries = tf.summary.merge_all()

    sv = tf.train.Supervisor(logdir=FLAGS.logdir, summary_op=None, save_model_secs=FLAGS.save_secs)
    with sv.managed_session() as sess:
        done = tf.train.global_step(sess, global_step)
        tf.logging.info("starting at step %d", done)
        for step in range(done + 1, FLAGS.steps + 1):
            x, y = sentences(64)
            sess.run(train_op, {words: x, labels: y, keep_prob: FLAGS.keep_prob})
            if step % 100 == 0:
                x, y = sentences(500)
                share, summary = sess.run(
                    [accuracy, summaries], {words: x, labels: y, keep_prob: 1}
                )
                sv.summary_computed(sess, summary)
                tf.logging.info("step %d: accuracy %.3f", step, share)
        sv.saver.save(sess, sv.save_path, global_step=global_step)


if __name__ == "__main__":
    tf.app.run()
