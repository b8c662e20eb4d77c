"""Which names a module offers, what to use for those that are left out, and the extras."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

_INSTEAD = {
    "complex64 complex128 qint8 quint8 qint32 float16 half bfloat16 int8 int16 uint16": (
        "Tensors are float32, float64, uint8, int32, int64 or bool."
    ),
    "SparseTensor SparseTensorValue sparse sparse_placeholder sparse_to_dense": (
        "Use tf.gather and the segment operations."
    ),
    "RaggedTensor ragged": "Use treefold's blocks, or treefold.Ragged.",
    "data FIFOQueue RandomShuffleQueue PaddingFIFOQueue TFRecordReader TextLineReader "
    "WholeFileReader io parse_example parse_single_example train.Example train.batch "
    "train.shuffle_batch train.string_input_producer train.Coordinator train.QueueRunner "
    "train.start_queue_runners": "Read data in Python or with a torch DataLoader, and feed it.",
    "estimator train.MonitoredSession train.MonitoredTrainingSession": (
        "Write a loop around Session.run, with a tf.train.Supervisor."
    ),
    "distribute train.Server train.ClusterSpec": ("Use torch.distributed."),
    "summary.audio summary.text": "Fetch the values, and log them with torch.utils.tensorboard.",
    "GraphDef MetaGraphDef import_graph_def saved_model graph_util train.import_meta_graph "
    "train.export_meta_graph train.write_graph train.NewCheckpointReader train.load_checkpoint": (
        "Build the graph again in Python, and use tf.train.Saver and tf.train.latest_checkpoint."
    ),
    "enable_eager_execution executing_eagerly function GradientTape keras": "Use PyTorch itself.",
    "custom_gradient": "Use tf.RegisterGradient with Graph.gradient_override_map.",
    "contrib.slim contrib.layers.conv2d contrib.layers.conv2d_transpose": "Use tf.layers.",
    "contrib.layers.dropout": "Use tf.layers.dropout.",
    "layers.max_pooling1d layers.average_pooling1d contrib.layers.max_pool2d "
    "nn.convolution nn.pool": "Use tf.nn's conv1d, conv2d, max_pool or avg_pool.",
    "nn.fused_batch_norm": "Use tf.nn.moments and tf.nn.batch_normalization.",
    "contrib.seq2seq nn.raw_rnn": (
        "Use tf.nn.dynamic_rnn or tf.while_loop, and weigh a loss of tf.nn by tf.sequence_mask."
    ),
    "train.SaverDef": "Leave out write_version.",
    "nn.static_bidirectional_rnn contrib.rnn.static_bidirectional_rnn": (
        "Use tf.nn.bidirectional_dynamic_rnn."
    ),
    "variance_scaling_initializer": "Use tf.contrib.layers.variance_scaling_initializer.",
    "orthogonal_initializer eye": "Make the array in NumPy, and give it as the value.",
    "scatter_update scatter_add": "Use tf.assign_add of a tf.scatter_nd.",
    "nn.nce_loss nn.sampled_softmax_loss": "Use tf.nn.sparse_softmax_cross_entropy_with_logits.",
    "metrics.accuracy metrics.mean metrics.auc": "Fetch the predictions, and count in NumPy.",
    "Print print Assert": "Fetch the tensor, and look at it in Python.",
    "fixed_size_partitioner variable_axis_size_partitioner": "Keep each variable in one piece.",
    "py_func py_function numpy_function": "Fetch its inputs, call it, and feed its results.",
    "compat": "Use treefold.graph itself, which has TensorFlow 1's names.",
}
_ADVICE = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}


def complete(module: ModuleType) -> None:
    """Make a public module, and those within it, explain their missing names.

    One that only gathers names gets its `__all__` here. Type checkers go by its `import x as x`.
    """
    names = vars(module)
    public = sorted(name for name in names if not name.startswith("_"))
    names.setdefault("__getattr__", explain_missing(module.__name__))
    for x in map(names.get, names.setdefault("__all__", public)):
        if isinstance(x, ModuleType):
            complete(x)


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def missing(name: str) -> NoReturn:
        short = f"{module}.{name}".removeprefix("treefold.graph.")
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        advice = _ADVICE.get(short, "PyTorch's own functions work on graph tensors too.")
        raise AttributeError(f"tf.{short} is left out of treefold.graph. {advice[:-1]}")

    return missing


def from_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        error.add_note('This needs an extra: pip install "treefold[scripts]"')
        raise
