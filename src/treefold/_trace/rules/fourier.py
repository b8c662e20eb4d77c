"""Fourier transforms, of whole signals and of their frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes, Size
from treefold._trace.graph import Tracer, current_graph, is_shared, require
from treefold._trace.nodes import per_call
from treefold._trace.rules.by_size import by_size
from treefold._trace.rules.padding import with_padding, without_padding
from treefold._trace.rules.shapes import SymSize, dims_of, from_end, require_equal
from treefold._trace.rules.table import Aten, Operand, Single, base_name, emit_one, rule

_KINDS = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"


@rule(" ".join(f"fft_{kind}{axes}" for kind in _KINDS for axes in ("", "2", "n")), symbolic="n s")
def _transform(
    op: Aten,
    x: Tensor,
    given: SymSize | list[SymSize] | None,
    axes: int | list[int] | None,
    norm: str | None,
) -> object:
    def transform(x: Tensor, lengths: list[int]) -> Tensor:
        options = (lengths[0], dims[0]) if isinstance(axes, int) else (lengths, dims)
        result: Tensor = op(x, *options, norm)
        return result.resolve_conj()  # a tracer cannot say that its conjugation is put off

    if not x.dim() or axes == [] or any(size == 0 for size in x.shape):
        return NotImplemented  # whether an empty tensor is an error depends on torch's backend
    kind = base_name(op).removeprefix("fft_").rstrip("2n")
    wanted = given if given is None or isinstance(given, list) else [given]
    if axes is None:
        axes = list(range(-len(wanted or x.shape), 0))
    dims = [from_end(dim, x.dim()) for dim in ([axes] if isinstance(axes, int) else axes)]
    lengths = [x.shape[dim] for dim in dims]
    if kind in ("irfft", "hfft"):  # the input is half of a symmetric signal
        lengths[-1] = 2 * (lengths[-1] - 1)
    for i, length in enumerate(wanted or ()):
        if isinstance(axes, int) or length != -1:
            lengths[i] = length
    require(all(length > 0 for length in lengths))
    shape = list(x.shape)
    for dim, length in zip(dims, lengths, strict=True):
        shape[dim] = length // 2 + 1 if kind in ("rfft", "ihfft") and dim == dims[-1] else length

    def run(op: Single, out: Shapes, x: Operand, lengths: list[Size]) -> Jagged:
        x = per_call(x, out.count)
        if Axis in map(type, lengths):  # padding a signal would change all of its frequencies
            return by_size(lambda x, *own: op(x, list(own)), [out], x.shapes.rank, [x], lengths)[0]
        if set(dims).isdisjoint(x.shapes.varying):
            return Jagged(out, op(x.rows, lengths))
        return with_padding(out, op(x.padded(dims), lengths))  # torch itself pads with zeros

    return emit_one(transform, run, shape, x, lengths)


@rule("fft_fftshift fft_ifftshift")
def _shift(op: Aten, x: Tensor, axes: list[int] | None) -> object:
    if not x.dim() or axes == []:
        return NotImplemented
    dims, is_inverse = dims_of(x, axes), base_name(op) == "fft_ifftshift"
    return x.roll([(x.shape[dim] + int(is_inverse)) // 2 for dim in dims], dims)


@rule("_conj _neg_view resolve_conj resolve_neg")
def _lazy_sign(op: Aten, x: Tensor) -> Tensor:
    """Trace a lazy view, or what may be one, as a copy. A write to either refuses the trace."""
    graph = current_graph()
    copy = {"_conj": torch.conj_physical, "_neg_view": torch.neg}.get(base_name(op), torch.clone)
    result: Tracer = graph.current(copy(x))
    graph.may_alias(result, graph.current(x))
    return result


@rule("stft")
def _short_time(
    op: Aten,
    x: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    *options: bool | None,
) -> object:
    if op._overloadname != "default" or options[-1]:  # it centres the frames, or aligns them
        return NotImplemented
    normalized, onesided, return_complex, _ = options
    hop, width = hop or size // 4, width or size
    require(x.shape[-1] >= size)
    shape = [*x.shape[:-1], (x.shape[-1] - size) // hop + 1, size]
    frames: Tensor = emit_one(Tensor.unfold, _frames, shape, x, -1, size, hop)
    if window is None and width < size:
        window = torch.ones(width, dtype=x.dtype, device=x.device)
    if window is not None:
        require_equal(window.shape, [width])
        before = (size - width) // 2
        frames = frames * (
            F.pad(window, [before, size - width - before]) if width < size else window
        )
    is_whole = frames.is_complex() or onesided is False
    transform = torch.fft.fft if is_whole else torch.fft.rfft
    result = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return torch.view_as_real(result) if return_complex is False else result


def _frames(op: Single, out: Shapes, x: Jagged, *options: int) -> Jagged:
    """Cut signals into frames. The rule for `unfold` would compute an index for each number."""
    return without_padding(out, op(x.padded(), *options))


@rule("istft", symbolic="length")
def _from_frames(op: Aten, x: Tensor, size: int, hop: int | None, *options: Any) -> object:
    def one(x: Tensor, window: Tensor | None, length: int) -> Tensor:
        result: Tensor = op(x, size, hop, width, window, *flags, length, return_complex)
        return result

    def run(op: Single, out: Shapes, x: Jagged, window: Tensor | None, length: Size) -> Jagged:
        def stacked(x: Tensor, length: int) -> Tensor:
            signals: Tensor = op(x.flatten(0, -3), window, length)
            return signals.view(*x.shape[:-2], length)

        return by_size(stacked, [out], 2, [x], [length])[0]

    width, window, *flags, length, return_complex = options
    if not is_shared(window) or is_shared(x):
        return NotImplemented
    require(all(n > 0 for n in x.shape))
    if length is None:
        length = (x.shape[-1] - 1) * (hop or size // 4) + (size % 2 if flags[0] else size)
    require(length > 0)
    return emit_one(one, run, [*x.shape[:-2], length], x, window, length)
