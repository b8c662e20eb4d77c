"""What treefold knows about torch's functions without running them, in one table.

Torch has each function under several names and owners, such as `torch.add`, `Tensor.add` and an
ATen operator's `overloadpacket`. So the table lists names: `*` is any text, and `.name` a property.

>>> facts(torch.Tensor.item).reads, facts(torch.Tensor.add_).in_place, facts(torch.add).in_place
(True, True, False)
"""

from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import NamedTuple


class Facts(NamedTuple):
    """What holds for every call of one torch function."""

    reads: bool
    """It hands a tensor's numbers to Python, where no operator shows their use."""
    reads_all: bool
    """It does so for a whole tensor, and not for a single number."""
    exposes_memory: bool
    """It gives access to a tensor's memory, or writes to it without counting that."""
    asks_layout: bool
    """It tells how a tensor lies in memory."""
    asks_sign: bool
    """It tells whether a tensor is a view that conjugates or negates the numbers in its memory."""
    resolves_sign: bool
    """It copies such a view, and returns any other tensor as it is."""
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
    makes_sparse: bool
    """It gives a sparse tensor, even if it is given a dense one."""
    makes_dense: bool
    """It gives a dense tensor for a sparse and a dense one, unless it `makes_sparse`."""
    counts_by_rank: bool
    """Ranks and options decide how many tensors it gives, though no schema says so."""
    pools: bool
    """It takes the maximum or the mean of each window."""
    takes_weights: bool
    """It is much quicker if all calls share one of its tensors."""
    convolves: bool
    takes_host_lengths: bool
    """Its integer tensors must stay on the host."""
    trusts_lengths: bool
    """It does not check the lengths that it is given, so made-up ones may crash it."""
    follows_settings: bool
    """Torch's settings, such as `sdpa_kernel`, choose its kernel."""
    suits_host: bool
    """It gives the same result on any device, and autocast leaves it alone."""
    takes_strides: bool
    """It is given strides and an offset, which count from the start of a tensor's memory."""
    depends_on_layout: bool
    """The ATen operator's result depends on how its tensor lies in memory."""
    stays_whole: bool
    """The operator's decomposition depends on whether autograd is on, so a trace cannot use it."""
    suits_empty: bool
    """The operator's rule is right if the tensors of only some calls are empty."""
    checks_values: bool
    """The operator has a rule, and fails for some indices, probabilities, lengths or matrices."""
    divides: bool
    """The operator fails if its divisor is the integer 0."""
    gives_contiguous: bool
    """The operator's results are contiguous, whatever it is given."""
    changes_strides: bool
    """Sizes decide whether the operator's results are contiguous, even if its arguments are."""
    asserts_on_indices: bool
    """The operator's kernel on a device asserts that its indices are in range."""
    asserts_on_floats: bool
    """The operator's kernel on a device asserts something of its floats."""


_ARITHMETIC = "add sub mul div truediv floordiv pow"
_AUGMENTED = f"{_ARITHMETIC} mod matmul and or xor lshift rshift"
_READS_ALL = "tolist numpy __array__ __dlpack__"
_ASKS_SIGN = "is_conj is_neg"
_SIMPLE = (
    "size dim numel len stride is_inference is_contiguous is_floating_point is_complex item tolist "
    "bool int float index long double getitem setitem unbind view reshape flatten squeeze "
    "unsqueeze expand t transpose permute detach contiguous clone repeat cat stack fill zero "
    "masked_fill triu tril neg invert and or add sub mul radd rsub rmul div floordiv remainder "
    "eq ne lt le gt ge"
)
_INDEXING = (
    "index index_select index_add index_copy index_fill index_put index_put_impl index_reduce "
    "gather scatter* take put embedding embedding_bag* embedding_renorm nll_loss*forward "
    "*margin_loss* max_unpool* repeat_interleave masked_scatter"
)


def _each(forms: str, names: str) -> str:
    return " ".join(form.format(name) for form in forms.split() for name in names.split())


_NAMES = {
    "reads": f"{_READS_ALL} item equal allclose "
    + _each("__{}__", "bool int float complex index format repr deepcopy reduce_ex"),
    "reads_all": _READS_ALL,
    "exposes_memory": "*data_ptr untyped_storage storage _typed_storage __dlpack__ "
    "apply_ map_ map2_",
    "asks_layout": "stride is_contiguous dim_order storage_offset ._base _is_view ._version "
    + _ASKS_SIGN,
    "asks_sign": _ASKS_SIGN,
    "resolves_sign": "resolve_conj resolve_neg",
    "asks_autograd": ".requires_grad .grad_fn .grad .is_leaf .retains_grad",
    "works_on_graph": "backward grad register_hook retain_grad requires_grad_ detach_ __set__",
    "in_place": "*[!_]_ *[!_]_.* __set__ __setitem__ " + _each("__i{}__", _AUGMENTED),
    "uses_only_type": "new new_* *_like",
    "uses_type_of_second": "to *_as",
    "arithmetic": _each("{} {}_ r{} __{}__ __r{}__ __i{}__", _ARITHMETIC),
    "may_copy": "contiguous reshape reshape_as flatten ravel",
    "makes_sparse": "sparse_* to_sparse* _spdiags smm hspmm hsmm sspaddmm",
    "makes_dense": "*mm *mv *matmul* linear add sub __add__ __sub__",
    "counts_by_rank": "where unique unique_consecutive",
    "pools": "max_pool[123]d avg_pool[123]d",
    "takes_weights": "*linear* *mm* *mv* *matmul* *_cell* conv* embedding* rnn* lstm gru einsum "
    "tensordot cdist index_select gather __getitem__",
    "convolves": "conv*",
    "takes_host_lengths": "*pack_*sequence *pad_*sequence lstm gru rnn_* ctc_loss tensor_split",
    "trusts_lengths": "*pack*_sequence* *segment_reduce* *embedding_bag* *ctc_loss* "
    "lstm* gru* rnn_*",
    "follows_settings": "*attention* conv* lstm gru rnn_tanh rnn_relu batch_norm ctc_loss "
    "linear bilinear *matmul* mm bmm addmm baddbmm einsum tensordot cdist *_cell",
    "suits_host": ".shape .dtype .ndim .layout .requires_grad ._version .is_nested .is_sparse .T "
    + _each("{} {}_ __{}__", _SIMPLE),
    "takes_strides": "*as_strided*",
    "depends_on_layout": "as_strided* _reshape_alias* set* resize*",
    "stays_whole": "linalg_* norm* nuclear_norm* svd* pinverse* ctc_loss* embedding_bag*",
    "checks_values": "index* gather* scatter* embedding* binary_cross_entropy* bernoulli* poisson* "
    "masked_scatter* ctc_loss *cholesky* inverse linalg_inv* linalg_solve linalg_solve_ex "
    "*matrix_power linalg_eig* *svd linalg_svdvals linalg_pinv pinverse "
    "linalg_matrix_rank linalg_matrix_norm istft",
    "suits_empty": "nonzero unbind index index_put index_put_ index_select index_add index_add_ "
    "linear embedding view unsqueeze expand alias detach _to_copy sum gelu silu leaky_relu",
    "divides": "div floor_divide remainder fmod",
    "gives_contiguous": "linear mm bmm addmm embedding index_select",
    "changes_strides": "permute transpose t slice narrow select expand broadcast_to unfold "
    "diagonal split_with_sizes unbind einsum",
    "asserts_on_indices": _each("{} _{} unsafe_{} _unsafe_{}", _each("{} {}_", _INDEXING)),
    "asserts_on_floats": "binary_cross_entropy multinomial bernoulli bernoulli_ poisson "
    "_assert_async",
}
# A pattern must be compiled, so plain names are looked up apart from them.
_PLAIN = {fact: set(names.split()) for fact, names in _NAMES.items()}
_PATTERNS = {fact: [x for x in names if "*" in x or "[" in x] for fact, names in _PLAIN.items()}


def name_of(function: object) -> str:
    """Return the name by which the table knows a function."""
    name: str = getattr(function, "__name__", "")
    return f".{function.__self__.__name__}" if name == "__get__" else name  # type: ignore[attr-defined]


@lru_cache(maxsize=4096)
def facts(function: object) -> Facts:
    """Look a torch function up in the table. Nothing holds of one that is not listed."""
    fits = partial(fnmatchcase, name := name_of(function))
    return Facts(*[name in _PLAIN[x] or any(map(fits, _PATTERNS[x])) for x in Facts._fields])
