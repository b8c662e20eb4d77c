"""Fold's package of modules, such as `blocks.layers`. Here each of them has all the names."""

import sys

from treefold._blocks import *  # noqa: F403
from treefold._blocks import __all__ as __all__

__path__: list[str] = []
for _name in ("block_compiler", "blocks", "layers", "metrics", "plan", "result_types", "util"):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name] = sys.modules[__name__]
