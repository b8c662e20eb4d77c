"""Draw some examples' calls beside the batch's steps, as an SVG that needs nothing else."""

import html
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #8c6d31 #6a51a3".split()  # noqa: SIM905
_OTHER, _MAX_BARS, _BAR, _PANEL, _MARGIN, _TOP = "#888888", 24, 18, 150, 16, 64


class Dot(NamedTuple):
    example: int
    step: int
    sources: list[int]
    """Earlier calls, by their place in the list."""


def draw(
    examples: int, steps: Sequence[tuple[str, int]], calls: Sequence[Dot], animate: bool
) -> str:
    """Return the SVG. `steps` has each step's operation and rows, and `calls` the dots to show."""
    colours = dict(zip(dict.fromkeys(op for op, _ in steps), _COLOURS, strict=False))
    shown = sorted({call.example for call in calls})
    left, bars = _MARGIN + _PANEL * len(shown) + _MARGIN, _bars(steps)
    width, height = left + 330, _TOP + max(_BAR * len(bars), 170) + _MARGIN
    seconds = min(0.7, 12 / max(len(steps), 1))

    def paint(op: str, step: int) -> str:
        timing = f' class="timed" style="animation-delay:{step * seconds:.2f}s"' if animate else ""
        return f'fill="{colours.get(op, _OTHER)}"{timing}'

    total = sum(rows for _, rows in steps)
    parts = [_text(_MARGIN, 24, f"{examples:,} examples, {total:,} calls", 'font-weight="bold"')]
    parts.append(_text(left, 24, f"{len(steps):,} batched steps", 'font-weight="bold"'))
    for column, example in enumerate(shown):
        x = _MARGIN + _PANEL * column
        parts.append(_text(x + _PANEL / 2, 46, f"example {example}", 'text-anchor="middle"'))
        places = _places(calls, example, x, height - _TOP - _MARGIN)
        radius = max(2, min(7, 45 / math.sqrt(len(places))))
        for index, (x2, y2) in places.items():
            for x1, y1 in map(places.__getitem__, calls[index].sources):
                parts.append(f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="#bbb"/>')
        for index, (cx, cy) in places.items():
            op = steps[step := calls[index].step][0]
            parts.append(
                f'<circle cx="{cx:.1f}" cy="{cy:.1f}" r="{radius:.1f}" {paint(op, step)}>'
                f"<title>{_escaped(op)}, step {step}</title></circle>"
            )
    most = max((rows for _, _, _, rows in bars), default=1)
    for line, (first, count, op, rows) in enumerate(bars):
        y, length = height - _MARGIN - _BAR * (line + 1), 3 + 110 * rows / most
        name = op if len(op) <= 18 else f"…{op[-17:]}"
        label = f"{name}: {rows:,}" + (f" in {count:,} steps" if count > 1 else "")
        parts.append(
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="14" {paint(op, first)}/>'
        )
        parts.append(_text(left + length + 6, y + 11, label))
    cycle = seconds * (len(steps) + 2)
    style = (
        f"<style>.timed{{opacity:.15;animation:run {cycle:.2f}s infinite}}@keyframes run"
        f"{{0%,{100 / (len(steps) + 2):.1f}%{{opacity:1}}60%,to{{opacity:.15}}}}</style>"
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
        f'{style if animate else ""}<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _bars(steps: Sequence[tuple[str, int]]) -> list[tuple[int, int, str, int]]:
    """List each bar's first step, step count, operation and rows. Too many steps share bars."""
    numbered = list(enumerate(steps))
    groups = [[x] for x in numbered]
    if len(groups) > _MAX_BARS:
        groups = [list(run) for _, run in groupby(numbered, lambda x: x[1][0])]
    if len(groups) > _MAX_BARS:
        by_op = defaultdict(list)
        for x in numbered:
            by_op[x[1][0]].append(x)
        groups = list(by_op.values())
    bars = [(g[0][0], len(g), g[0][1][0], sum(rows for _, (_, rows) in g)) for g in groups]
    if rest := bars[_MAX_BARS:]:
        bars[_MAX_BARS:] = [
            (rest[0][0], sum(x[1] for x in rest), "others", sum(x[3] for x in rest))
        ]
    return bars


def _places(
    calls: Sequence[Dot], example: int, left: int, height: int
) -> dict[int, tuple[float, float]]:
    """Place an example's dots: inputs at the bottom, in order, and others above their sources."""
    own = [index for index, call in enumerate(calls) if call.example == example]
    across = {index: float(place) for place, index in enumerate(_inputs(calls, own))}
    columns = len(across)
    level: dict[int, int] = {}
    for index in own:
        sources = calls[index].sources
        level[index] = max((level[x] + 1 for x in sources), default=0)
        if sources:
            across[index] = sum(map(across.__getitem__, sources)) / len(sources)
    rise = min(36, (height - 14) / max(*level.values(), 1))
    return {
        index: (
            left + 10 + (_PANEL - 20) * (across[index] + 0.5) / columns,
            _TOP + height - 10 - rise * level[index],
        )
        for index in own
    }


def _inputs(calls: Sequence[Dot], own: list[int]) -> Iterator[int]:
    seen, stack = set(), own[:]
    while stack:
        if (index := stack.pop()) not in seen:
            seen.add(index)
            stack += reversed(calls[index].sources)
            if not calls[index].sources:
                yield index


def _escaped(text: str) -> str:
    return html.escape("".join(x if x.isprintable() else " " for x in text))


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="#222" {more}>{_escaped(text)}</text>'
