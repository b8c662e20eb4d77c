import pytest

import treefold.graph as tf


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as fresh:
        yield fresh


@pytest.fixture
def sess():
    with tf.Session() as session:
        yield session
