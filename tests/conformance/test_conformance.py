"""Each `*_cases.py` gives what the original library did, as recorded in `*_expected.json`."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import treefold as td
import treefold.graph as tf
from treefold import loom

TOLERANCE = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2}


def recorded(suite):
    cases = runpy.run_path(str(Path(__file__).with_name(f"{suite}_cases.py")))
    expected = json.loads(Path(__file__).with_name(f"{suite}_expected.json").read_text("utf-8"))
    return [pytest.param(cases[name], value, id=name) for name, value in expected.items()]


def assert_near(actual, expected, dtype):
    np.testing.assert_allclose(actual, expected, TOLERANCE[dtype], TOLERANCE[dtype] / 10)


def assert_matches(actual, expected):
    match expected:
        case {"array": array, "dtype": dtype, "shape": shape}:
            assert isinstance(actual, np.ndarray | np.generic)
            assert (str(actual.dtype), list(actual.shape)) == (dtype, shape)
            if dtype in TOLERANCE:
                assert_near(actual.tolist(), array, dtype)
            else:
                assert actual.tolist() == array
        case {"tuple": items} | [*items]:
            assert isinstance(actual, list if isinstance(expected, list) else tuple)
            for pair in zip(actual, items, strict=True):
                assert_matches(*pair)
        case {"dict": items}:
            assert set(map(str, actual)) == set(items)
            for key, item in actual.items():
                assert_matches(item, items[str(key)])
        case float():
            assert type(actual) is float
            assert_near(actual, expected, "float32")
        case _:
            assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.parametrize(
    ("case", "expected"),
    [case for suite in ("graph", "fold", "programs", "networks") for case in recorded(suite)],
)
def test_a_case_does_what_the_original_did(case, expected):
    with tf.Graph().as_default(), tf.Session():
        if isinstance(expected, dict) and "raises" in expected:
            with pytest.raises(Exception) as caught:
                case(td, tf, loom)
            assert expected["raises"] in [kind.__name__ for kind in caught.type.__mro__]
        else:
            assert_matches(case(td, tf, loom), expected)
