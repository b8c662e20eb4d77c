"""What treefold knows about torch's functions without running them, in one table.

Torch has each function under several names and owners, such as `torch.add`, `Tensor.add` and an
ATen operator. So the table lists names, with `*` for any text, and a property is `.name`.

>>> facts(torch.Tensor.item).reads, facts(torch.Tensor.add_).in_place, facts(torch.add).in_place
(True, True, False)
"""

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple


class Facts(NamedTuple):
    """What holds for every call of one torch function."""

    reads: bool
    """It hands a tensor's numbers to Python, where no operator shows their use."""
    reads_all: bool
    """It does so for a whole tensor, and not for a single number."""
    exposes_memory: bool
    """It gives access to a tensor's memory."""
    asks_layout: bool
    """It tells how a tensor lies in memory."""
    asks_autograd: bool
    """It tells a tensor's place in autograd's graph."""
    works_on_graph: bool
    """It acts on autograd's graph, and not on numbers."""
    in_place: bool
    """It changes its first argument."""
    uses_only_type: bool
    """It takes only the shape, dtype and device of its tensor."""
    uses_type_of_second: bool
    """It takes only the shape, dtype and device of its second tensor."""
    arithmetic: bool
    """It adds, subtracts, multiplies, divides or raises to a power."""
    may_copy: bool
    """It gives a view if the strides allow that, and else a copy."""
    pools: bool
    """It takes the maximum or the mean of each window."""
    takes_weights: bool
    """It is much quicker if all calls share one of its tensors."""
    convolves: bool
    takes_host_lengths: bool
    """Its integer tensors must stay on the host."""
    follows_settings: bool
    """Torch's settings, such as `sdpa_kernel`, choose its kernel."""


_ARITHMETIC = "add sub mul div truediv floordiv pow"
_AUGMENTED = f"{_ARITHMETIC} mod matmul and or xor lshift rshift"
_READS_ALL = "tolist numpy __array__ __dlpack__"


def _each(forms: str, names: str) -> str:
    return " ".join(form.format(name) for form in forms.split() for name in names.split())


_NAMES = {
    "reads": f"{_READS_ALL} item equal allclose "
    + _each("__{}__", "bool int float complex index format repr deepcopy reduce_ex"),
    "reads_all": _READS_ALL,
    "exposes_memory": "data_ptr untyped_storage storage",
    "asks_layout": "stride is_contiguous dim_order storage_offset ._base _is_view ._version",
    "asks_autograd": ".requires_grad .grad_fn .grad .is_leaf",
    "works_on_graph": "backward grad register_hook retain_grad requires_grad_ detach_ __set__",
    "in_place": "*[!_]_ *[!_]_.* __set__ __setitem__ " + _each("__i{}__", _AUGMENTED),
    "uses_only_type": "new new_* *_like",
    "uses_type_of_second": "to *_as",
    "arithmetic": _each("{} {}_ r{} __{}__ __r{}__ __i{}__", _ARITHMETIC),
    "may_copy": "contiguous reshape reshape_as flatten ravel",
    "pools": "max_pool[123]d avg_pool[123]d",
    "takes_weights": "*linear* *mm* *mv* *matmul* *_cell* conv* embedding* rnn* lstm gru einsum "
    "tensordot cdist index_select gather __getitem__",
    "convolves": "conv*",
    "takes_host_lengths": "*pack_*sequence *pad_*sequence lstm gru rnn_* ctc_loss tensor_split",
    "follows_settings": "*attention* conv* lstm gru rnn_tanh rnn_relu batch_norm ctc_loss",
}


def name_of(function: object) -> str:
    """Return the name by which the table knows a function."""
    name: str = getattr(function, "__name__", "")
    return f".{function.__self__.__name__}" if name == "__get__" else name  # type: ignore[attr-defined]


@lru_cache(maxsize=4096)
def facts(function: object) -> Facts:
    """Look a torch function up in the table. Nothing holds of one that is not listed."""
    name = name_of(function)
    return Facts(*[any(fnmatchcase(name, x) for x in _NAMES[y].split()) for y in Facts._fields])
