"""Write the files beside this one. Run it in this folder, with TensorFlow 1.15.

The tests build the same graphs with `treefold.graph`, which they pass as `tf`.
"""

import numpy as np

IDS, LABELS = [[0, 3, 1], [2, 2, 4]], [1, 0]
VALUES = {
    "float32": np.float32([[1.5, -2.0, 0.1]]),
    "float64": np.float64(1 / 3),
    "uint8": np.uint8([0, 255]),
    "int32": np.int32(-7),
    "int64": np.int64([-(2**40)]),
    "bool": np.array([True, False]),
    "empty": np.zeros([0, 2], np.float32),
}


def model(tf):
    """Its logits, and a training step for each optimizer."""
    x = tf.nn.embedding_lookup(tf.get_variable("words", [5, 2]), IDS)
    x = tf.layers.conv1d(x, 2, 2, padding="same", use_bias=False)
    x = tf.layers.batch_normalization(x, training=True)
    _, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(2), x, dtype=tf.float32)
    logits = tf.layers.dense(state.h, 2)
    loss = tf.losses.sparse_softmax_cross_entropy(LABELS, logits)
    count, train = tf.train.get_or_create_global_step(), tf.train
    with tf.variable_scope("all"), tf.control_dependencies(tf.get_collection("update_ops")):
        step = train.AdamOptimizer(0.05).minimize(loss, count)
        with tf.control_dependencies([step]):
            steps = [train.ExponentialMovingAverage(0.9).apply()]
    others = [
        train.AdamOptimizer(0.05, 0.5),
        train.MomentumOptimizer(0.1, 0.9),
        train.AdagradOptimizer(0.1),
        train.RMSPropOptimizer(0.1, momentum=0.5),
        train.AdadeltaOptimizer(1.0, epsilon=1e-2),
        train.FtrlOptimizer(0.1),
        train.AdagradDAOptimizer(0.1, count),
    ]
    pairs = [(tf.gradients(loss, x)[0], x) for x in tf.trainable_variables("dense")]
    return logits, steps + [x.apply_gradients(pairs) for x in others]


def of_each_dtype(tf):
    """Variables on two devices, each of which a sharded saver gives a file."""
    variables = {}
    for i, (name, value) in enumerate(VALUES.items()):
        with tf.device(f"/cpu:{i % 2}"):
            variables[name] = tf.Variable(value, name=name)
    return variables


def write(tf):
    with tf.Graph().as_default(), tf.Session() as sess:
        tf.set_random_seed(0)
        logits, steps = model(tf)
        saver = tf.train.Saver(save_relative_paths=True)
        sess.run(tf.global_variables_initializer())
        for number in 1, 2:
            for step in steps:
                sess.run(step)
            saver.save(sess, "trained/model", number, write_meta_graph=False)
        expected = {"restored logits": sess.run(logits)}
        for step in steps * 2:
            sess.run(step)
        expected.update({x.op.name: sess.run(x) for x in tf.global_variables()})
        np.savez_compressed("trained/expected.npz", **expected)

    config = tf.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), tf.Session(config=config) as sess:
        of_each_dtype(tf)
        tf.get_variable("parts", [2], partitioner=tf.fixed_size_partitioner(2))
        tf.get_variable("half", [2], tf.float16)
        sess.run(tf.global_variables_initializer())
        saver = tf.train.Saver(sharded=True)
        saver.save(sess, "./dtypes", write_meta_graph=False, write_state=False)

    tf.contrib.learn.preprocessing.VocabularyProcessor(3).fit(["a café a"]).save("vocabulary")


if __name__ == "__main__":
    import tensorflow

    write(tensorflow)
