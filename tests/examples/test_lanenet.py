import itertools
import re

import lanenet
import numpy as np
import pytest
import torch

import treefold.graph as tf


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def loss_by_loops(points, labels):
    lanes = [points[labels == lane] for lane in set(labels.flat) - {0}]
    means = [lane.mean(0) for lane in lanes]
    pull = [((x - x.mean(0)).norm(dim=1) - lanenet.PULL_MARGIN).relu().square() for x in lanes]
    gaps = [(a - b).norm() for a, b in itertools.combinations(means, 2)]
    push = [(lanenet.PUSH_MARGIN - gap).relu().square() for gap in gaps]
    terms = [x.mean() for x in pull], push, [0.001 * mean.norm() for mean in means]
    return sum(sum(term) / len(term) for term in terms if term)


def test_the_loss_and_its_gradient_match_plain_loops():
    # Three lanes, of which one is a single pixel; one lane; and none.
    labels = np.array([[[7, 7, 0], [2, 4, 2]], [[0, 1, 1], [1, 0, 0]], [[0, 0, 0], [0, 0, 0]]])
    points = torch.randn(3, 2, 3, 2, generator=torch.Generator().manual_seed(0))
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.constant(points.numpy())
        loss = lanenet.discriminative_loss(x, tf.constant(labels))
        value, (gradient,) = session.run([loss, tf.gradients(loss, x)])
    expected = sum(map(loss_by_loops, points.requires_grad_(), labels)) / len(labels)
    expected.backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, points.grad, atol=1e-5)


def test_a_short_run_lowers_the_loss_and_writes_a_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    lanenet.main(["--steps", "40", "--plot", str(tmp_path / "lanes.png")])
    before, after = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert after < before / 4
    assert (tmp_path / "lanes.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_with_no_folder_is_refused_before_training(capsys, tmp_path):
    with pytest.raises(SystemExit):
        lanenet.main(["--plot", str(tmp_path / "missing" / "lanes.png")])
    assert "there is no folder" in capsys.readouterr().err
