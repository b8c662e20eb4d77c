"""Dense layers, batch normalisation, initializers and regularizers."""

from treefold.graph._layers.dense import (
    flatten as flatten,
    fully_connected as fully_connected,
    l1_regularizer as l1_regularizer,
    l2_regularizer as l2_regularizer,
    linear as linear,
)
from treefold.graph._layers.normalization import batch_norm as batch_norm
from treefold.graph._layers.weightless import contrib_dropout as _dropout
from treefold.graph._state.initializers import (
    variance_scaling_initializer as variance_scaling_initializer,
    xavier_initializer as xavier_initializer,
)

dropout, xavier_initializer_conv2d = _dropout, xavier_initializer
