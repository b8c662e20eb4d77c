"""Keep the objects of a batch in lockstep out of the cycle collector's oldest generation.

Such a batch makes thousands of objects that live exactly as long as it does. Each that reaches the
oldest generation brings a full collection nearer, even if it is freed soon after, and a full
collection walks all of torch's objects, which takes longer than several batches.

Examples that run one after another are left alone, since each one's cycles should go when it ends.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_COLLECTIONS = 200  # before their survivors grow old; Python's default is 10


@contextmanager
def aging_slowly() -> Iterator[None]:
    """Put off collections of the middle generation. Young cycles are collected as usual.

    One that is overdue is made first, when the last batch's objects are likely to be gone.
    """
    young, middle, old = before = gc.get_threshold()
    if middle >= _YOUNG_COLLECTIONS:  # as inside another batch, which will put it back
        yield
        return
    if young and gc.isenabled() and gc.get_count()[1] > middle:
        gc.collect(1)
    try:
        gc.set_threshold(young, _YOUNG_COLLECTIONS, old)
        yield
    finally:
        if gc.get_threshold() == (young, _YOUNG_COLLECTIONS, old):  # or else the user has set it
            gc.set_threshold(*before)
