"""Dynamic batching for PyTorch: write the model for one example, and run a batch of them fast."""

from treefold import nn
from treefold._autobatch.lists import ragged
from treefold._autobatch.model import autobatch
from treefold._autobatch.operation import batched
from treefold._autobatch.pausing import fork
from treefold._autobatch.spec import shared
from treefold._autobatch.weave import Weave
from treefold._engine.ragged import Ragged
from treefold._inspect.check import check
from treefold._inspect.explain import explain

__all__ = [
    "Ragged",
    "Weave",
    "autobatch",
    "batched",
    "check",
    "explain",
    "fork",
    "nn",
    "ragged",
    "shared",
]
