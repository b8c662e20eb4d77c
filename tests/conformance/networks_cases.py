"""Conformance cases for treefold.graph: losses, layers, averages and readers of data.

Each case starts in a fresh default graph with a default session installed.
networks_expected.json holds what TensorFlow 1.15.0 (CPU) returned when it ran this file.
"""

import gzip
import json
import os
import runpy
import struct
import tempfile

import numpy as np

HERE = os.path.dirname(os.path.abspath(__file__))
_shared = runpy.run_path(os.path.join(HERE, "programs_cases.py"))
run, init, dims, wave, load_waves, layout, probe = (
    _shared[name] for name in "run init dims wave load_waves layout probe".split()
)


def case_whole_floats_are_sizes(td, tf, loom):
    made = [tf.zeros([2.0, 3]), tf.ones([4 / 2]), tf.placeholder(tf.int32, [None, 2.0])]
    made += [tf.constant(1, shape=[2.0]), tf.layers.dense(tf.ones([1, 2]), 6 / 2)]
    return list(map(dims, made)), tf.Dimension(2) == 2.0


def case_a_fraction_is_no_size(td, tf, loom):
    try:
        tf.get_variable("w", [2.5])
    except (TypeError, ValueError):
        return "refused"


def case_what_follows_from_a_known_shape_needs_no_feed(td, tf, loom):
    x = tf.placeholder(tf.float32, [2, 1])
    return run(tf, [tf.shape(x), tf.size(x), tf.zeros_like(x), tf.ones_like(x, tf.int32)])


def case_strings(td, tf, loom):
    phase = tf.placeholder(tf.string)
    same = tf.equal(phase, "train")
    chosen = tf.cond(same, lambda: tf.constant("a"), lambda: tf.identity(phase))
    words = tf.constant([["é", "b\0"]])
    found = [run(tf, [same, chosen], {phase: x}) for x in ("train", b"test")]
    return (
        [(flag, text.decode()) for flag, text in found],
        run(tf, tf.not_equal(words, ["é".encode(), b"b"])),
        [x.decode() for x in run(tf, words)[0]],
        (words.dtype == tf.string, dims(words)),
    )


def case_strings_do_not_mix_with_numbers(td, tf, loom):
    tf.equal(tf.constant("1"), tf.constant(1))


def case_a_registered_gradient_may_give_none(td, tf, loom):
    tf.RegisterGradient("OnlySecond")(lambda op, g: (None, 10 * g))
    x, y = tf.constant([0.0, 4.0]), tf.constant([1.0, 2.0])
    root = tf.sqrt(x)
    with tf.get_default_graph().gradient_override_map({"Mul": "OnlySecond"}):
        z = tf.multiply(root, y)
    missing, slope = tf.gradients(z, [x, y])
    # A gradient of zeros through the root at 0 would turn the other path's into NaN.
    return missing, run(tf, [slope, tf.gradients(z + 3 * x, x)[0]])


def case_convolutions_with_one_channel(td, tf, loom):
    forward = lambda x, w: tf.nn.conv2d(x, w, [1, 1, 1, 1], "SAME")
    back = lambda x, w: tf.nn.conv2d_transpose(x, w, [1, 3, 3, 2], [1, 1, 1, 1])
    w = wave([3, 3, 2, 1], 2)
    return probe(tf, forward, wave([1, 3, 3, 2], 1), w), probe(tf, back, wave([1, 3, 3, 1], 1), w)


def case_depthwise_and_atrous_convolutions(td, tf, loom):
    ways = [
        lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
        lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, 1, 1, 1], "VALID", [2, 1]),
        lambda x, w: tf.nn.atrous_conv2d(x, w, 2, "SAME"),
    ]
    return [probe(tf, fn, wave([1, 4, 3, 2], 1), wave([2, 3, 2, 2], 2)) for fn in ways]


def case_resize_bilinear(td, tf, loom):
    resize, x = tf.image.resize_bilinear, wave([1, 3, 4, 2], 1)
    found = [
        probe(tf, lambda x: resize(x, size, **how), x)
        for size in ([5, 3], [1, 7])
        for how in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ]
    size = tf.placeholder(tf.int32, [2])
    y = resize(np.arange(4, dtype=np.uint8).reshape(1, 2, 2, 1), size)
    return found, dims(y), run(tf, y, {size: [3, 2]})


def case_conv1d_and_pooling_layers(td, tf, loom):
    x, pictures = tf.constant(wave([1, 7, 2], 1)), wave([1, 3, 5, 1], 2)
    ys = [tf.layers.conv1d(x, 2, 2, 2, "same"), tf.layers.conv1d(x, 1, [3], dilation_rate=2)]
    for pool in tf.layers.max_pooling2d, tf.layers.average_pooling2d:
        ys += [pool(tf.constant(pictures), 2, 2, "same"), pool(tf.constant(pictures), [1, 3], 1)]
    load_waves(tf)
    return layout(tf.global_variables()), run(tf, ys)


def case_dropout_layer(td, tf, loom):
    x, training = tf.ones([200, 3]), tf.placeholder(tf.bool, [])
    y = tf.layers.dropout(x, 0.75, [200, 1], training=training)
    rows = [run(tf, y, {training: flag}) for flag in (False, True)]
    return [np.unique(x, axis=0) for x in (*rows, run(tf, tf.layers.dropout(x)))]


def case_reductions_of_losses(td, tf, loom):
    names = "NONE SUM MEAN SUM_OVER_BATCH_SIZE SUM_BY_NONZERO_WEIGHTS".split()
    return [
        run(tf, tf.losses.compute_weighted_loss(wave([2, 2], 1), weights, reduction=how))
        for weights in (2.0, [[0.0], [3.0]], [[0, 0]], [[1.0, -1.0]])
        for how in (getattr(tf.losses.Reduction, name) for name in names)
    ]


def case_weights_of_a_lower_rank_are_refused(td, tf, loom):
    tf.losses.compute_weighted_loss(tf.ones([2, 2]), [1.0, 2.0])


def case_losses(td, tf, loom):
    hot, weights = np.eye(3, dtype=np.int32)[[2, 0]], np.float32([[0.5], [2.0]])
    ways = [
        lambda x: tf.losses.softmax_cross_entropy(hot, x, weights[:, 0], 0.1),
        lambda x: tf.losses.sparse_softmax_cross_entropy([2, 0], x),
        lambda x: tf.losses.sparse_softmax_cross_entropy([[2], [0]], x, weights),
        lambda x: tf.losses.sigmoid_cross_entropy(hot, x, weights, 0.2),
        lambda x: tf.losses.mean_squared_error(hot, x, loss_collection=None),
    ]
    return [probe(tf, fn, wave([2, 3], 1)) for fn in ways], len(tf.get_collection("losses"))


def case_total_loss(td, tf, loom):
    none = tf.losses.get_regularization_loss()
    w = tf.get_variable("w", initializer=[3.0], regularizer=tf.nn.l2_loss)
    tf.losses.mean_squared_error([1.0], w)
    init(tf)
    total = tf.losses.get_total_loss
    return run(tf, [none, tf.losses.get_regularization_loss(), total(), total(False)])


def case_legacy_decoder_and_loss(td, tf, loom):
    old, cell = tf.contrib.legacy_seq2seq, tf.nn.rnn_cell.GRUCell(3)
    xs, start = [tf.constant(wave([2, 3], i)) for i in range(3)], cell.zero_state(2, tf.float32)
    taught, _ = old.rnn_decoder(xs, start, cell)
    free, state = old.rnn_decoder(xs, start, cell, lambda last, i: last * i, "again")
    targets, weights = [[0, 2], [1, 1], [2, 0]], [[1.0, 0.0], [0.5, 0.0], [2.0, 0.0]]
    losses = [old.sequence_loss_by_example(taught, targets, weights, x) for x in (True, False)]
    load_waves(tf)
    return layout(tf.global_variables()), run(tf, [free, state, losses])


def case_moving_averages(td, tf, loom):
    w, count = tf.Variable([1.0, 2.0], name="w"), tf.contrib.framework.get_or_create_global_step()
    step, seen = tf.train.GradientDescentOptimizer(0.1).minimize(w * w, count), []
    x = tf.placeholder(tf.float32, [], "x")
    averages = tf.train.ExponentialMovingAverage(0.3, count)
    with tf.variable_scope("average"), tf.control_dependencies([step]):
        update = averages.apply([w, x])
    init(tf)
    for value in 1.0, 2.0, 4.0, 8.0:
        run(tf, update, {x: value})
        seen.append(run(tf, [averages.average(w), averages.average(x)]))
    with tf.variable_scope("later"):
        expected = tf.train.ExponentialMovingAverage(0.5).average_name(w)
    restored = {name: v.name for name, v in averages.variables_to_restore().items()}
    return seen, restored, expected, layout(tf.moving_average_variables())


def case_mean_iou(td, tf, loom):
    labels, predictions = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.int64, [None])
    mean, update = tf.metrics.mean_iou(labels, predictions, 4)
    run(tf, tf.local_variables_initializer())
    seen = [run(tf, mean)]
    for right, found in ([0, 1, 1], [0, 0, 1]), ([2, 1], [1, 1]):
        seen += [run(tf, update, {labels: right, predictions: found}), run(tf, mean)]
    return seen, layout(tf.local_variables())


def case_vocabulary(td, tf, loom):
    documents, found = ["the NASAProbe isn't well-made, café", "b a b the a c the", ""], []
    for least in 0, 1:
        processor = tf.contrib.learn.preprocessing.VocabularyProcessor(6, least)
        rows = [*processor.fit_transform(documents), *processor.transform(["new the"])]
        found.append([rows, processor.vocabulary_._mapping, list(processor.reverse(rows))])
    return found


def case_mnist(td, tf, loom):
    read = tf.contrib.learn.datasets.mnist.read_data_sets
    with tempfile.TemporaryDirectory() as folder:
        for part, n in ("train", 4), ("t10k", 1):
            with gzip.open(os.path.join(folder, part + "-images-idx3-ubyte.gz"), "wb") as file:
                file.write(struct.pack(">4I", 2051, n, 1, 2) + bytes(range(240, 240 + 2 * n)))
            with gzip.open(os.path.join(folder, part + "-labels-idx1-ubyte.gz"), "wb") as file:
                file.write(struct.pack(">2I", 2049, n) + bytes(range(n)))
        plain = read(folder, validation_size=1)
        raw = read(folder, one_hot=True, dtype=tf.uint8, reshape=False, validation_size=1)
    train = plain.train
    batches = [(train.next_batch(2, shuffle=False), train.epochs_completed) for _ in range(4)]
    return [(x.images, x.labels, x.num_examples) for x in (*plain, raw.test)], batches


def case_the_bytes_of_records(td, tf, loom):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "records")
        with tf.python_io.TFRecordWriter(path) as writer:
            for record in b"\0\xff", b"", b"three":
                writer.write(record)
        with open(path, "rb") as file:
            return file.read().hex(), [x.hex() for x in tf.python_io.tf_record_iterator(path)]


def encoded(value):
    if isinstance(value, (np.ndarray, np.generic)):
        return {"array": value.tolist(), "dtype": str(value.dtype), "shape": list(value.shape)}
    if isinstance(value, dict):
        return {"dict": {key: encoded(x) for key, x in value.items()}}
    if isinstance(value, (list, tuple)):
        items = list(map(encoded, value))
        return items if isinstance(value, list) else {"tuple": items}
    return value


def record(tf):
    lines = []
    for name, case in [pair for pair in globals().items() if pair[0].startswith("case_")]:
        with tf.Graph().as_default(), tf.Session():
            try:
                found = encoded(case(None, tf, None))
            except (TypeError, ValueError) as error:
                found = {"raises": type(error).__name__}
        lines.append(f' "{name}": {json.dumps(found)}')
    with open(os.path.join(HERE, "networks_expected.json"), "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import tensorflow

    record(tensorflow)
