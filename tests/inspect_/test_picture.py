from xml.etree import ElementTree

import pytest
import torch

import treefold as td

NAME = "<b>&\0add"
add = td.batched(torch.add, name=NAME)


def total(tree):
    return add(*map(total, tree)) if isinstance(tree, tuple) else tree


def test_a_picture_has_a_mark_for_each_call_and_step_and_names_stay_text(tmp_path):
    td.explain(td.autobatch(total), [(1, (2, 3)), (4, 5)]).save(tmp_path / "p.svg", animate=True)
    root = ElementTree.parse(tmp_path / "p.svg").getroot()
    counts = [len(root.findall(f"{{*}}{tag}")) for tag in ("circle", "path", "rect", "b", "style")]
    assert counts == [3, 1, 1 + 2, 0, 1] and "<b>& add: 2" in root.itertext()


def test_a_large_batch_gives_a_small_picture():
    def chain(length):
        x = 0
        for _ in range(length):
            x = add(x, 1)
        return x

    svg = td.explain(td.autobatch(chain), [500] * 50)._repr_svg_()
    assert len(svg) < 100_000 and "25,000 in 500 steps" in svg


@pytest.mark.on_default_path
def test_steps_have_their_names_in_the_profiler():
    with torch.profiler.profile() as profile:
        td.autobatch(total)([(1, (2, 3))])
    assert sum(event.name.startswith("<b>&") for event in profile.events()) == 2
