"""Fold's low-level API: declare batched operations, then weave each example's calls by hand."""

from treefold._loom.loom import Loom
from treefold._loom.ops import LoomOp, PassThroughLoomOp, TypeShape
from treefold._loom.weaver import Weaver

__all__ = ["Loom", "LoomOp", "PassThroughLoomOp", "TypeShape", "Weaver"]
