"""The count of training steps."""

from typing import Any

from treefold.graph._core.dtypes import int64
from treefold.graph._core.graph import Graph, GraphKeys, get_default_graph
from treefold.graph._core.tensor import Runs
from treefold.graph._state.scopes import AUTO_REUSE, VariableScope, get_variable, variable_scope
from treefold.graph._state.variables import Variable


def get_global_step(graph: Graph | None = None) -> Variable | None:
    """Find the graph's count of steps, if it has one.

    Args:
        graph: The graph to look in; by default the default one.

    Returns:
        The first of `GraphKeys.GLOBAL_STEP`, or else the variable named `global_step`, or None.

    Examples:
        >>> print(tf.train.get_global_step())
        None
        >>> tf.train.get_or_create_global_step() is tf.train.get_global_step()
        True
    """
    graph = graph or get_default_graph()
    named = graph.get_collection(GraphKeys.GLOBAL_VARIABLES, "global_step:0$")
    return next(iter(graph.get_collection(GraphKeys.GLOBAL_STEP) + named), None)


def global_step(sess: Runs, global_step_tensor: Any) -> int:
    """Read a count of steps.

    Args:
        sess: The session to read it in.
        global_step_tensor: The variable or tensor that holds the count.

    Returns:
        The count, as a Python `int`.

    Examples:
        >>> count = tf.Variable(7)
        >>> sess.run(count.initializer)
        >>> tf.train.global_step(sess, count)
        7
    """
    return int(sess.run(global_step_tensor))


def get_or_create_global_step() -> Variable:
    """Find or make the graph's count of steps, which `minimize` advances when it is given it.

    Returns:
        What `get_global_step` finds, or else a new `int64` variable that starts at 0.

    Examples:
        >>> count = tf.train.get_or_create_global_step()
        >>> step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.Variable(1.0), count)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> int(sess.run(count))
        1
    """
    if (found := get_global_step()) is not None:
        return found
    with variable_scope(VariableScope(), reuse=AUTO_REUSE):
        return get_variable("global_step", [], int64, trainable=False)
