import numpy as np
import pytest
from torch import nn

import treefold as td
import treefold.graph as tf


def test_a_bad_example_is_named_with_the_path_inside_it():
    leaf = td.Record({"position": td.Vector(3)}) >> td.GetItem(0)
    subtree = td.ForwardDeclaration()
    node = td.GetItem("children") >> td.Map(subtree()) >> td.Sum()
    tree = td.OneOf(
        lambda x: "node" if "children" in x else "leaf", {"leaf": leaf, "node": node}, name="tree"
    )
    subtree.resolve_to(tree)
    good = {"position": [0, 0, 0]}
    with pytest.raises(TypeError) as caught:
        td.Compiler.create(tree)([good, {"children": [good, {"position": [0.5, 1.0]}]}])
    example, path, block, advice = caught.value.__notes__
    assert str(caught.value) == "Vector(3) expected 3 numbers but got 2: [0.5, 1.0]"
    assert caught.value.example_index == 1 and "1 (of 2" in example and "Map(Scalar())" in advice
    assert path.endswith('example["children"][1]["position"]')
    assert (
        '["leaf"] > Record["position"] > Vector(3), made at ' in block
        and "test_errors.py:" in block
    )


@pytest.mark.parametrize(
    ("block", "example"), [(td.Scalar, None), (lambda: td.Vector(2), [1, None])]
)
def test_none_is_no_number(block, example):
    with pytest.raises(TypeError, match="None"):
        block().eval(example)


def test_a_type_error_names_both_blocks_and_leaves_them_usable():
    three = td.Vector(3) >> td.Identity()
    add = td.Function(tf.negative).set_input_type(4)
    with pytest.raises(
        TypeError, match=r"(?s)Vector\(3\), made at .*py:\d+, gives .*negative.*takes"
    ):
        three >> td.Identity() >> add
    free = td.Identity()
    with pytest.raises(TypeError):
        td.Pipe(three, free, add)
    assert free.input_type is None and (td.Vector(4) >> free >> add).eval([1] * 4).sum() == -4


def test_a_failure_in_a_step_names_its_example_in_both_worlds(sess):
    model = td.Compiler.create(td.Scalar("int64") >> nn.Embedding(3, 1))
    for run in (model, lambda x: model.output_tensors[0].eval(model.build_feed_dict(x, 2))):
        with pytest.raises(IndexError) as caught:
            run([0, 1, 2, 7, 0])
        assert caught.value.example_index == 3


def test_a_feed_that_failed_fails_again(sess):
    model = td.Compiler.create(td.Scalar())
    feed = {model.loom_input_tensor: model.build_loom_input_batched([1, "one", 3], 1)}
    for _ in range(2):
        with pytest.raises(ValueError, match="one"):
            sess.run(model.output_tensors, feed)


def test_another_models_loom_input_is_refused(sess):
    one, other = (td.Compiler.create(td.Vector(n)) for n in (1, 2))
    with pytest.raises(ValueError, match="another model"):
        one.output_tensors[0].eval({one.loom_input_tensor: other.build_loom_inputs([np.ones(2)])})


def test_an_example_that_contains_itself_is_stopped():
    child = td.ForwardDeclaration(td.PyObjectType(), [])
    child.resolve_to(size := td.Map(child()) >> td.Sum())
    cycle = []
    cycle.append(cycle)
    with pytest.raises(RecursionError, match="contain itself") as caught:
        td.Compiler.create(size, max_calls=20_000)([[], cycle])
    assert caught.value.example_index == 1 and len("".join(caught.value.__notes__)) < 1000
