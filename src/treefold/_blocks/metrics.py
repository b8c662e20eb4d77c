"""Collect tensors from anywhere in a model."""

from typing import Any

from treefold._blocks.block import Block
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.run import Run
from treefold._blocks.types import PY, VOID, TensorType, TupleType


class Metric(Block):
    """Collects values, such as losses, from anywhere in a model.

    It takes a tensor, or a tensor and its Python label, appends that to the metric, and gives
    nothing. The order is that of evaluating the examples one after another.

    Args:
        metric_name: The metric to append to. Several blocks may share it.

    Examples:
        >>> td.Map(td.Scalar() >> td.Metric("seen")).eval([1, 2], tolist=True)
        ([None, None], {'seen': [1.0, 2.0]})
    """

    def __init__(self, metric_name: str) -> None:
        self.metric_name = metric_name
        super().__init__((), None, VOID, str(metric_name))

    @property
    def _labelled(self) -> bool:
        return isinstance(self.input_type, TupleType)

    def _infer(self) -> None:
        if found := self.input_type:
            tensor, label = self._in.items(2) if self._labelled else (found, PY)
            if not isinstance(tensor, TensorType) or label != PY:
                self._in.refuse("a tensor, or a tensor and a Python label")

    def _compile(self, program: Builder) -> Closure:
        name = self.metric_name

        def with_label(run: Run, pair: Any) -> None:
            run.metrics[name].append(pair[0])
            run.labels[name].append(pair[1])

        return with_label if self._labelled else lambda run, x: run.metrics[name].append(x)

    def _metric(self) -> tuple[str, bool]:
        return self.metric_name, self._labelled

    def _title(self) -> str:
        return f"Metric({self.metric_name!r})"
