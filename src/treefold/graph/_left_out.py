"""What to use in place of the TensorFlow names that are left out on purpose."""

from collections.abc import Callable
from typing import NoReturn

_INSTEAD = {
    "string complex64 complex128 qint8 quint8 qint32 float16 half bfloat16 int8 int16 uint16": (
        "Tensors are float32, float64, uint8, int32, int64 or bool. Turn text into ids in Python."
    ),
    "SparseTensor SparseTensorValue sparse sparse_placeholder sparse_to_dense": (
        "Use tf.gather and the segment operations."
    ),
    "RaggedTensor ragged": "Use treefold's blocks, or treefold.Ragged.",
    "data FIFOQueue RandomShuffleQueue PaddingFIFOQueue TFRecordReader TextLineReader "
    "WholeFileReader python_io io parse_example parse_single_example train.Example train.batch "
    "train.shuffle_batch train.string_input_producer train.Coordinator train.QueueRunner "
    "train.start_queue_runners": "Read data in Python or with a torch DataLoader, and feed it.",
    "estimator train.Supervisor train.MonitoredSession train.MonitoredTrainingSession": (
        "Write a loop around Session.run, with a tf.train.Saver."
    ),
    "distribute train.Server train.ClusterSpec train.replica_device_setter": (
        "Use torch.distributed."
    ),
    "summary Summary": "Fetch the values, and log them with torch.utils.tensorboard.",
    "GraphDef MetaGraphDef import_graph_def saved_model graph_util train.import_meta_graph "
    "train.export_meta_graph train.write_graph train.NewCheckpointReader train.load_checkpoint "
    "train.get_checkpoint_state": (
        "Build the graph again in Python, and use tf.train.Saver and tf.train.latest_checkpoint."
    ),
    "app flags": "Use argparse.",
    "logging": "Use Python's logging.",
    "gfile": "Use open and pathlib.",
    "enable_eager_execution executing_eagerly function GradientTape keras custom_gradient "
    "RegisterGradient": "Use PyTorch itself.",
    "layers contrib.slim": "Use tf.contrib.layers.fully_connected, or torch.nn.",
    "nn.conv1d nn.conv2d nn.conv3d nn.conv2d_transpose nn.convolution nn.max_pool nn.avg_pool "
    "contrib.layers.conv2d": "Use torch.nn.",
    "nn.dynamic_rnn nn.static_rnn nn.bidirectional_dynamic_rnn contrib.rnn.static_rnn": (
        "Use tf.scan over the cell, or treefold's RNN block."
    ),
    "fixed_size_partitioner variable_axis_size_partitioner": "Keep each variable in one piece.",
    "contrib.layers.l1_regularizer contrib.layers.l2_regularizer": "Add tf.nn.l2_loss to the loss.",
    "py_func py_function numpy_function": "Fetch its inputs, call it, and feed its results.",
    "compat": "Use treefold.graph itself, which has TensorFlow 1's names.",
}
_ADVICE = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def missing(name: str) -> NoReturn:
        short = f"{module}.{name}".removeprefix("treefold.graph.")
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        advice = _ADVICE.get(short, "PyTorch's own functions work on graph tensors too.")
        raise AttributeError(f"tf.{short} is left out of treefold.graph. {advice[:-1]}")

    return missing
