"""Draw `docs/speed.svg` from the tables of `docs/performance.md`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {
    "transformer": "Transformer",
    "lstm_tagger": "LSTM tagger",
    "pointnet": "Point sets",
    "message_passing": "Graph network",
}
COLOURS = {"A loop": "#b8bec6", "Batched by hand": "#5b6470", "treefold": "#1f77d0"}


def speeds(page: str) -> dict[str, tuple[float, float, float]]:
    """For each model, those of the loop, of batching by hand and of treefold."""

    def ratios(name: str) -> list[float]:
        row = next(x for x in page.splitlines() if x.startswith(f"| `{name}` |"))
        return [float(x) for x in re.findall(r"([\d.]+)x \|", row)]

    found = {}
    for name, title in MODELS.items():
        over_hand, _, over_loop = ratios(name)
        found[title] = over_hand / over_loop, 1.0, over_hand
    for size, loop, fused in zip((25, 256), ratios("loop"), ratios("treefold-fused"), strict=True):
        found[f"TreeLSTM, compiled\nbatch {size}"] = loop, 1.0, fused
    return found


def main() -> None:
    found = speeds((DOCS / "performance.md").read_text("utf-8"))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    axes = (figure := Figure(figsize=(8.5, 2.5), layout="constrained")).subplots()
    for place, (name, colour) in enumerate(COLOURS.items()):
        xs, heights = (
            [i + 0.27 * (place - 1) for i in range(len(found))],
            [x[place] for x in found.values()],
        )
        axes.bar_label(
            axes.bar(xs, heights, 0.26, color=colour, label=name), fmt="%.2f", fontsize=8
        )
    axes.set(xticks=range(len(found)), xticklabels=list(found), yticks=[], ymargin=0.12)
    axes.set_title(
        "Speed of a training step on one CPU thread, relative to batching by hand", loc="left"
    )
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
