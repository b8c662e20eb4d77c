"""The files that treefold writes."""

from treefold._files.atomic import write_atomically
from treefold._files.tensors import format_of, load_tensors, save_tensors, version_of

__all__ = ["format_of", "load_tensors", "save_tensors", "version_of", "write_atomically"]
