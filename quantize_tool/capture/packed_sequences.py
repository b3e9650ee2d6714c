"""Packed sequences, whose size depends on the lengths, as a padded batch with those lengths.

While the model is captured, a PackedSequence holds the padded batch `[steps, rows, ...]` as its
`data`, and a mask `[steps, rows]` as its `batch_sizes`. Recurrent layers become operators of our
own that take the lengths, as ONNX's do, and that pack only when they run.
"""

import traceback
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from quantize_tool.capture.tracer_patches import recurrent_shapes

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LIBRARY = torch.library.Library("quantize_tool", "FRAGMENT")


def _run_packed(kind: str, x: Tensor, state: Any, *options: Any) -> tuple[Tensor, ...]:
    *options, batch_first, lengths = options  # type: ignore[assignment]
    if torch.compiler.is_exporting():
        return recurrent_shapes(x, state, *options, batch_first)
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first, enforce_sorted=False)
    order, back = packed.sorted_indices, packed.unsorted_indices
    state = [part[:, order] for part in state] if kind == "lstm" else state[:, order]
    output, *finals = getattr(torch, kind)(packed.data, packed.batch_sizes, state, *options)
    steps = x.shape[int(batch_first)]
    padded = pad_packed_sequence(packed._replace(data=output), batch_first, total_length=steps)[0]
    return padded, *(final[:, back] for final in finals)


for _kind in RECURRENT:
    _state, _results = ("Tensor[]", 3) if _kind == "lstm" else ("Tensor", 2)
    _LIBRARY.define(
        f"{_kind}(Tensor input, {_state} hx, Tensor[] params, bool has_biases, int num_layers, "
        "float dropout, bool train, bool bidirectional, bool batch_first, Tensor lengths) "
        f"-> ({', '.join(['Tensor'] * _results)})"
    )
    _LIBRARY.impl(_kind, partial(_run_packed, _kind), "CompositeImplicitAutograd")


def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The padded batch and its mask, in place of the operator inside `pack_padded_sequence`."""
    x = x.transpose(0, 1) if batch_first else x
    return x, torch.arange(x.shape[0], device=lengths.device)[:, None] < lengths.clamp(min=1)


def pad_packed(
    x: Tensor, mask: Tensor, batch_first: bool, padding: float, steps: int
) -> tuple[Tensor, Tensor]:
    """The batch and its lengths, in place of the operator inside `pad_packed_sequence`."""
    lengths = mask.sum(0)
    x = torch.where(mask.to(x.device)[(..., *[None] * (x.ndim - 2))], x, padding)
    if _total_length() is None:
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        x = x[:longest]
    else:
        x = nn.functional.pad(x, (0, 0) * (x.ndim - 1) + (0, steps - x.shape[0]), value=padding)
    return x.transpose(0, 1) if batch_first else x, lengths


def _total_length() -> int | None:
    """The length that `pad_packed_sequence` was asked for, which its operator is not told."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next(frame for frame in frames if frame.f_code is pad_packed_sequence.__code__)
    length: int | None = caller.f_locals["total_length"]
    return length


def accept_padded_packs(module: nn.Module) -> None:
    if type(module).forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward):
        vars(module)["forward"] = partial(_recurrent_forward, module)


def _recurrent_forward(layer: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence) or input.batch_sizes.dtype != torch.bool:
        return type(layer).forward(layer, input, hx)
    x, is_lstm = input.data, layer.mode == "LSTM"
    if hx is None:
        rows = layer.num_layers * (1 + layer.bidirectional), x.shape[1]
        hx = x.new_zeros(*rows, layer.proj_size or layer.hidden_size)
        hx = (hx, x.new_zeros(*rows, layer.hidden_size)) if is_lstm else hx
    else:
        hx = layer.permute_hidden(hx, input.sorted_indices)
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    options = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    operator = getattr(torch.ops.quantize_tool, layer.mode.lower())
    output, *finals = operator(x, hx, weights, *options, False, input.batch_sizes.sum(0))
    final = layer.permute_hidden(finals if is_lstm else finals[0], input.unsorted_indices)
    return input._replace(data=output), tuple(final) if is_lstm else final
