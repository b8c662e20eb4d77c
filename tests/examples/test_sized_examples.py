import random
import re

import graph_network
import pytest
import tagger
import torch

import treefold as td


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.mark.parametrize("example", [tagger, graph_network])
def test_a_short_run_halves_the_errors_of_the_best_guess(example, capsys):
    example.main(["--train", "2400", "--held-out", "100"])
    guess, *_, last = map(float, re.findall(r"accuracy ([\d.]+)", capsys.readouterr().out))
    assert 100 - last < (100 - guess) / 2


def test_each_is_one_step():
    rng = random.Random(0)
    for module, batch in [
        (tagger.Tagger(), [tagger.generate(rng)[0] for _ in range(5)]),
        (graph_network.Network(), [graph_network.generate(rng) for _ in range(5)]),
    ]:
        td.check(model := td.autobatch(module), batch)
        assert td.explain(model, batch).steps[0].rows == 5


def test_distances_are_those_along_a_path():
    edges = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]])
    path = graph_network.Graph(torch.eye(7).long()[1], torch.cat([edges, edges.flip(0)], 1))
    assert graph_network.distances(path).tolist() == [1, 0, 1, 2, 3, 4, 4]


def test_a_pretrained_model_gives_the_loops_vectors():
    transformers = pytest.importorskip("transformers")
    import pretrained

    try:
        encoder = transformers.AutoModel.from_pretrained(pretrained.NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained.NAME)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    encoded = [tokenizer(text, return_tensors="pt") for text in pretrained.TEXTS]
    expected = [encoder(**x).last_hidden_state for x in encoded]
    vectors = pretrained.embed(pretrained.TEXTS)
    means = torch.cat([x.mean(1) for x in expected])
    torch.testing.assert_close(vectors, torch.nn.functional.normalize(means))
    assert (vectors @ vectors.T).fill_diagonal_(-1).argmax(1).tolist() == [2, 4, 0, 5, 1, 3]

    keywords = {name: td.each([x[name] for x in encoded]) for name in encoded[0]}
    for output, states in zip(
        td.autobatch(encoder, stack=False)(**keywords), expected, strict=True
    ):
        torch.testing.assert_close(output.last_hidden_state, states, atol=1e-4, rtol=1e-4)


def test_a_stream_of_prompts_writes_the_loops_tokens():
    pytest.importorskip("transformers")
    import generate

    try:
        writer = generate.Writer().eval()
    except OSError:
        pytest.skip("the model cannot be downloaded")
    model, prompts = td.autobatch(writer), list(map(writer.tokenizer.encode, generate.PROMPTS))
    with torch.no_grad():
        assert list(model.stream(prompts, max_examples=3, limit=9)) == [
            writer(x, 9) for x in prompts
        ]
        assert {step.op for step in td.explain(model, prompts, limit=2).steps} == {"step"}
