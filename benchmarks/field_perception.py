"""Programs on speech and images, each written for one example."""

import torch
import torch.nn.functional as F
from against_loop import Mode, Program
from field_parts import draw_sizes, mlp
from torch import nn


def wav2vec2() -> Program:
    """Train a small wav2vec2 from transformers on waves of different lengths."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    config = Wav2Vec2Config(
        vocab_size=12,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=(16, 16, 16),
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="group",
    )
    net = Wav2Vec2ForCTC(config).eval()

    def run(wave):
        return net(wave[None]).logits[0]

    def draw(count):
        return [[torch.randn(n) for n in draw_sizes(400, 1200, count)]]

    return Program(run, draw, net, Mode.TRAINS)


def spectrogram() -> Program:
    """Train a classifier on the log of a filtered short-time Fourier transform."""
    net = mlp(16, 32, 8)
    net.window, net.bank = nn.Buffer(torch.hann_window(64)), nn.Buffer(torch.rand(16, 33))

    def run(wave):
        spectrum = torch.stft(
            wave, 64, 16, window=net.window, center=True, pad_mode="reflect", return_complex=True
        )
        power = spectrum.abs() ** 2
        return net((net.bank @ power).clamp(min=1e-6).log().T).mean(0)

    def draw(count):
        return [[torch.randn(n) for n in draw_sizes(300, 900, count)]]

    return Program(run, draw, net, Mode.TRAINS)


def tts() -> Program:
    """Turn text into a wave whose length follows from the predicted durations."""
    embed, duration, upsample, to_wave = net = nn.ModuleList(
        [
            nn.Embedding(30, 16),
            nn.Conv1d(16, 1, 3, padding=1),
            nn.ConvTranspose1d(16, 8, 8, 4, 2),
            nn.Conv1d(8, 1, 7, padding=3),
        ]
    )

    def run(text):
        hidden = embed(text).T
        frames = hidden.repeat_interleave(duration(hidden)[0].exp().ceil().long(), dim=1)
        return to_wave(F.leaky_relu(upsample(frames))).tanh()[0]

    def draw(count):
        return [[torch.randint(30, (n,)) for n in draw_sizes(5, 30, count)]]

    return Program(run, draw, net, Mode.INFERS)


def ctc() -> Program:
    """Train with the CTC loss on frames and labels of different lengths."""
    net = mlp(16, 64, 10)

    def run(frames, labels):
        scores = net(frames).log_softmax(-1)
        return F.ctc_loss(scores, labels, torch.tensor(len(frames)), torch.tensor(len(labels)))

    def draw(count):
        return [
            [torch.randn(n, 16) for n in draw_sizes(20, 60, count)],
            [torch.randint(1, 10, (n,)) for n in draw_sizes(2, 9, count)],
        ]

    return Program(run, draw, net, Mode.TRAINS)


def hungarian() -> Program:
    """Train a detector's head, with SciPy matching its guesses to the true boxes."""
    from scipy.optimize import linear_sum_assignment

    classify, locate = net = nn.ModuleList([nn.Linear(32, 6), mlp(32, 32, 4)])

    def costs(queries, boxes, labels):
        logits, guesses = classify(queries), locate(queries).sigmoid()
        low = torch.max(guesses[:, None, :2], boxes[:, :2])
        high = torch.min(guesses[:, None, :2] + guesses[:, None, 2:], boxes[:, :2] + boxes[:, 2:])
        overlap = (high - low).clamp(min=0).prod(-1)
        iou = overlap / (guesses[:, 2:].prod(-1)[:, None] + boxes[:, 2:].prod(-1) - overlap)
        cost = 5 * torch.cdist(guesses, boxes, p=1) - logits.softmax(-1)[:, labels] - 2 * iou
        return logits, guesses, cost.detach()

    def loss(logits, guesses, boxes, labels, rows, columns):
        target = torch.full((20,), 5)
        target[rows] = labels[columns]
        class_loss = F.cross_entropy(logits, target)
        return class_loss + F.l1_loss(guesses[rows], boxes[columns], reduction="sum")

    def run(queries, boxes, labels):
        logits, guesses, cost = costs(queries, boxes, labels)
        rows, columns = linear_sum_assignment(cost.cpu())
        return loss(logits, guesses, boxes, labels, torch.as_tensor(rows), torch.as_tensor(columns))

    def draw(count):
        sizes = draw_sizes(0, 12, count)
        return [
            [torch.randn(20, 32) for _ in sizes],
            [torch.rand(n, 4) for n in sizes],
            [torch.randint(5, (n,)) for n in sizes],
        ]

    return Program(run, draw, net, Mode.TRAINS)


def images() -> Program:
    """Classify images whose heights and widths both differ."""
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 16, 3, 1, 1),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 5),
    ).eval()

    def run(image):
        return net(image[None])[0]

    def draw(count):
        heights, widths = draw_sizes(20, 40, count), draw_sizes(20, 40, count)
        return [[torch.randn(3, *size) for size in zip(heights, widths, strict=True)]]

    return Program(run, draw, net, Mode.INFERS)


class GradientNorms(nn.Module):
    """This gives the norm of one picture's gradient by all weights, as for clipping."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 24, 3),
            nn.ReLU(),
            nn.Conv2d(24, 48, 3),
            nn.ReLU(),
            nn.AvgPool2d(3),
            nn.Flatten(),
            nn.Linear(48 * 8 * 8, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )

    def forward(self, picture, label):
        loss = F.cross_entropy(self.layers(picture[None]), label[None])
        slopes = torch.autograd.grad(loss, list(self.parameters()))
        return torch.stack([slope.norm() for slope in slopes]).norm()

    def draw(self, count):
        return list(torch.randn(count, 1, 28, 28)), list(torch.randint(10, (count,)))


def gradient_norms() -> Program:
    """Take a gradient for each example by the weights that all share."""
    module = GradientNorms()
    return Program(module, module.draw, module, Mode.DIFFERENTIATES)
