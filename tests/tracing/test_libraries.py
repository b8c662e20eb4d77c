"""Libraries' models are traced as their own docs call them. Nothing is downloaded."""

import pytest
import torch
import transformers
from torch_geometric import nn as geometric
from torch_geometric.data import Data
from with_loop import assert_like_loop, assert_one_step, rows

import treefold as td

marks = pytest.mark.parametrize("mark", [lambda f: f, td.traced], ids=["wrapped", "traced"])


def prompts():
    ids = [torch.randint(3, 50, (1, n)) for n in (5, 9, 3, 12)]
    pairs = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    return list(map(transformers.BatchEncoding, pairs))


def contents(x):
    return dict(x.items()) if hasattr(x, "items") else x.to_dict() if type(x) is Data else x


def gpt2(**tokens):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, **tokens
    )
    config.bos_token_id = config.eos_token_id = 1
    return transformers.GPT2LMHeadModel(config).eval()


@marks
def test_an_encoder_takes_a_tokenizers_output_with_its_mask(mark):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.BertModel(config).double().eval()
    example = mark(lambda inputs: model(**inputs))
    assert_one_step(example, prompts(), weights=model.parameters(), view=contents)


@marks
def test_a_warning_about_padding_is_a_guard(mark):
    model, batch = gpt2(pad_token_id=0).double(), [x["input_ids"] for x in prompts()]
    assert_one_step(mark(lambda ids: model(ids).logits), batch, weights=model.parameters())


def test_generate_stays_python_and_its_forward_pass_is_traced():
    model = gpt2()

    def example(inputs):
        return model.generate(**inputs, max_new_tokens=4, do_sample=False)

    report = assert_like_loop(example, prompts(), view=contents)
    assert "model" in report.traced and "example" in report.not_traced


@pytest.mark.parametrize("layer", [geometric.GCNConv, geometric.GATConv, geometric.SAGEConv])
def test_a_stock_graph_layer_takes_a_graph(layer):
    conv = layer(4, 4)
    graphs = [Data(x, torch.randint(len(x), (2, 9))) for x in rows(*range(4, 12))]
    example = lambda graph: conv(graph.x, graph.edge_index).relu().mean(0)  # noqa: E731
    assert_one_step(example, graphs, weights=conv.parameters(), view=contents)
