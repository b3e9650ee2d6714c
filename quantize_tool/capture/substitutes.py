"""Functions that a file cannot hold as they are, written with operators that it can."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from quantize_tool.capture import packed_sequences

aten = torch.ops.aten
_CASTS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16, Tensor.double: torch.float64}


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """A lookup and a reduction, so that the table is quantized and an empty bag gives zeros."""
    vectors = functional.embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights[..., None]
    counted = torch.ones_like(input, dtype=torch.bool)
    if padding_idx is not None:
        counted = input != padding_idx % weight.shape[0]
    neutral = torch.finfo(vectors.dtype).min if mode == "max" else 0.0
    vectors, counts = torch.where(counted[..., None], vectors, neutral), counted.to(vectors.dtype)
    if offsets is None:
        total, counts = vectors.amax(1) if mode == "max" else vectors.sum(1), counts.sum(1)
    else:
        tokens, bags = input.shape[0], offsets.shape[0]
        starts = offsets.long().clamp(max=tokens)
        marks = starts.new_zeros(tokens + 1).scatter_add(0, starts, torch.ones_like(starts))
        bag = (marks[:-1].cumsum(0) - 1).clamp(min=0)
        total = vectors.new_full((bags, vectors.shape[1]), neutral).scatter_reduce(
            0, bag[:, None].expand_as(vectors), vectors, "amax" if mode == "max" else "sum"
        )
        counts = counts.new_zeros(bags).scatter_add(0, bag, counts)
        if include_last_offset:
            total, counts = total[:-1], counts[:-1]
    if mode == "max":
        return torch.where(counts[:, None] > 0, total, 0.0)
    return total / counts[:, None].clamp(min=1) if mode == "mean" else total


def _program_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    *others: Any,
) -> tuple[Tensor, None, None, None]:
    """The operator that an exported program calls. Only its backward pass reads other results."""
    name = ("sum", "mean", "max")[mode]
    bags = embedding_bag(indices, weight, offsets, None, 2, scale_grad_by_freq, name, *others)
    return bags, None, None, None


def grouped_mm(
    rows: Tensor, experts: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """Rows sorted by expert, each times its own expert's matrix. Every expert is computed."""
    owner = (torch.arange(rows.shape[0], device=rows.device)[:, None] >= offs[:-1]).sum(1)
    products = torch.einsum("si,eio->seo", rows, experts)
    return products.gather(1, owner[:, None, None].expand(-1, 1, experts.shape[2]))[:, 0]


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """`[rows, frames, size]` laid out `hop` apart and summed; it may end in spare zeros."""
    count = -(-frames.shape[2] // hop)
    frames = functional.pad(frames, (0, count * hop - frames.shape[2]))
    shifted = [
        functional.pad(frames[..., part * hop : (part + 1) * hop], (0, 0, part, count - 1 - part))
        for part in range(count)
    ]
    return sum(shifted[1:], shifted[0]).flatten(1)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The overlap-add of windowed inverse transforms, over that of the squared window."""
    if return_complex:
        options = hop_length, win_length, window, center, normalized, onesided, length
        return torch.istft(input, n_fft, *options, return_complex=True)
    hop, parts = hop_length or n_fft // 4, torch.view_as_real(input)
    parts = (parts if input.ndim == 3 else parts[None])[:, : n_fft // 2 + 1].transpose(1, 2)
    # A real signal's upper bins mirror the lower, so count those twice and keep the real part.
    bins = torch.arange(n_fft // 2 + 1, device=parts.device)
    parts = parts * (1 + ((bins > 0) & (2 * bins < n_fft)).to(parts.dtype))[:, None]
    spectrum = torch.view_as_complex(
        functional.pad(parts, (0, 0, 0, (n_fft - 1) // 2)).contiguous()
    )
    frames = torch.view_as_real(torch.fft.ifft(spectrum, dim=2))[..., 0]
    window = parts.new_ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    window = functional.pad(window, (spare // 2, spare - spare // 2))
    wave = _overlap_add(frames * window * (n_fft**0.5 if normalized else 1), hop)
    envelope = _overlap_add(window.square().expand(1, frames.shape[1], -1), hop)
    start = n_fft // 2 if center else 0
    wave = (wave / envelope.clamp(min=1e-11))[:, start:]
    wanted = n_fft + hop * (frames.shape[1] - 1) - 2 * start if length is None else length
    wave = functional.pad(wave, (0, wanted - wave.shape[1]))
    return wave if input.ndim == 3 else wave[0]


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.embedding_bag: embedding_bag,
    torch.istft: istft,
    Tensor.istft: istft,
    aten.istft.default: istft,
    aten.embedding_bag.default: _program_embedding_bag,
    aten.embedding_bag.padding_idx: _program_embedding_bag,
    torch._pack_padded_sequence: packed_sequences.pack_padded,
    torch._pad_packed_sequence: packed_sequences.pad_packed,
}
#: By name, as transformers defines one of them only when it is imported.
_GROUPED_PRODUCTS = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


def _substitute_for(function: Any) -> Callable[..., Any] | None:
    is_grouped = getattr(function, "__name__", "") in _GROUPED_PRODUCTS
    return grouped_mm if is_grouped else _SUBSTITUTES.get(function)


class Substitutes(TorchFunctionMode):
    """Runs the substitutes if `active`, and takes each `widened` type to mean float32."""

    def __init__(self, widened: frozenset[torch.dtype], active: bool = True) -> None:
        super().__init__()
        self._widened, self._active = widened, active
        #: The name of the first function replaced, and the calls that led to it from the model.
        self.first_use: tuple[str, list[traceback.FrameSummary]] | None = None
        self._depth = len(list(traceback.walk_stack(None)))

    def _wide(self, value: Any) -> Any:
        is_widened = isinstance(value, torch.dtype) and value in self._widened
        return torch.float32 if is_widened else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._widened:
            func = Tensor.float if _CASTS.get(func) in self._widened else func
            args, kwargs = map(self._wide, args), {k: self._wide(v) for k, v in kwargs.items()}
        substitute = _substitute_for(func) if self._active else None
        if substitute and self.first_use is None:
            self.first_use = func.__name__.lstrip("_"), traceback.extract_stack()[self._depth + 1 :]
        return (substitute or func)(*args, **kwargs)
