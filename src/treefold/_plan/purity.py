"""Find the calls that only turn data into data, and so need no gradient.

In one step with a prediction, such a call's result would come to need one.
"""

from collections.abc import Sequence

import numpy as np

from treefold._ir.signature import Signature
from treefold._ragged.arrays import Bools, Ints, ints, owners


def pure_calls(
    signatures: Sequence[Signature], numbers: Ints, counts: Ints, writers: Ints, is_data: Bools
) -> Bools | None:
    """Tell for each call whether it only turns data into data. Return None if no call does.

    `writers` has each operand's call, or -1. For the latter, `is_data` tells whether it is data.
    """
    pure = ints([x.kind.is_weightless for x in signatures]).astype(np.bool_)[numbers]
    readers = owners(counts)
    pure[readers[(writers < 0) & ~is_data]] = False
    edges = (writers >= 0) & pure[readers]
    pure[readers[edges & ~pure[writers]]] = False
    edges &= pure[readers]
    if pure.sum() == len(np.unique(readers[edges])):  # none starts from data alone
        return None
    found = pure.tolist()
    for writer, reader in zip(writers[edges].tolist(), readers[edges].tolist(), strict=True):
        found[reader] = found[reader] and found[writer]
    return np.array(found, np.bool_)
