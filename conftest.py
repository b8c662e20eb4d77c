"""The setting that the reference states for the examples in docstrings."""

import numpy as np
import pytest
import torch

import treefold as td
import treefold.graph as tf


@pytest.fixture(autouse=True)
def _docstring_setting(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    with tf.Graph().as_default(), tf.Session() as sess:
        doctest_namespace.update(np=np, torch=torch, nn=torch.nn, td=td, tf=tf, sess=sess)
        yield
