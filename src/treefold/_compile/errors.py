"""The reasons for which an operation is left to the default path."""

BY_COUNT = "what it does depends on the number of rows"
MIXES_ROWS = "it does not keep each row to itself"


class Unfusable(Exception):
    """An operation cannot be compiled. The message completes "it is not fused, since ..."."""


class BadSample(Exception):
    """The operation itself raises for the sample's arguments, so a later batch may do better."""
