import re

import numpy as np
import pytest
import seqgan
import torch

import treefold.graph as tf


@pytest.fixture(autouse=True)
def session(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        yield session


def test_sequences_are_sampled_as_often_as_their_losses_say(session):
    model = seqgan.Generator("model", 2, 3, tf.truncated_normal_initializer(stddev=0.5))
    session.run(tf.global_variables_initializer())
    sequences, counts = np.unique(session.run(model.sample(5000)), axis=1, return_counts=True)
    losses = session.run(model.losses(tf.constant(sequences)))
    np.testing.assert_allclose(counts / 5000, np.exp(-losses.sum(0)), atol=0.02)


@pytest.mark.parametrize("position", [0, 2, 3])
def test_roll_outs_keep_a_token_and_those_before_it_and_redraw_the_rest(session, position):
    model = seqgan.Generator("model", length=4)
    tokens = model.sample(5)
    rewards = seqgan.roll_out(model, lambda x: tf.to_float(x[position]), tokens)
    session.run(tf.global_variables_initializer())
    tokens, rewards = session.run([tokens, rewards])
    assert (rewards == tokens[position]).all(1).tolist() == [t >= position for t in range(4)]


def test_the_policy_gradient_teaches_what_is_rewarded(session):
    model = seqgan.Generator("model", words=4, length=3)
    tokens = model.sample(32)
    rewards = seqgan.roll_out(model, lambda x: tf.reduce_mean(tf.to_float(x > 2), 0), tokens)
    update = seqgan.minimize(model.policy_loss(tokens, rewards - 0.5), model, 0.03)
    session.run(tf.global_variables_initializer())
    for _ in range(20):
        session.run(update)
    assert (session.run(tokens) == 3).mean() > 0.9


def test_a_short_run_lowers_the_oracles_loss(capsys):
    seqgan.main(["--train", "500", "--pretrain", "20", "--rounds", "1"])
    real, untrained, *trained = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert len(trained) == 3
    assert real < trained[-1] < untrained - 0.25
