"""Recurrent layers as ONNX's own operators, with a free sequence length.

The PyTorch exporter unrolls a plain RNN, and takes an LSTM's projection for another weight.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.onnx.ops
from torch import Tensor
from torch.nn import functional

from quantize_tool.formats.layers import OPSET

#: By ATen name: the ONNX operator, and for each of its gates the place of that gate in PyTorch.
OPERATORS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}
#: One direction of one layer: input matrix, hidden matrix, both biases if any, projection if any.
Weights = Sequence[Tensor]


def recurrent_layers(kind: str, named: dict[str, Any]) -> tuple[Tensor, ...]:
    """The results of the ATen operator `kind` in eval mode, given its arguments by name.

    Those include `lengths` where the model packed its sequences.
    """
    x = named["input"].transpose(0, 1) if named["batch_first"] else named["input"]
    initial = named["hx"] if kind == "lstm" else [named["hx"]]
    directions, parameters = 1 + named["bidirectional"], named["params"]
    count = len(parameters) // (named["num_layers"] * directions)
    groups = [parameters[start : start + count] for start in range(0, len(parameters), count)]
    finals = []
    for start in range(0, len(groups), directions):
        weights = groups[start : start + directions]
        states = [state[start : start + directions] for state in initial]
        layer = _projected if count % 2 else partial(_layer, kind)
        x, *final = layer(x, weights, states, named.get("lengths"))
        finals.append(final)
    output = x.transpose(0, 1) if named["batch_first"] else x
    return output, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _layer(
    kind: str, x: Tensor, weights: Sequence[Weights], states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    operator, order = OPERATORS[kind]
    directions, hidden = len(weights), int(weights[0][1].shape[1])

    def gates(index: int) -> Tensor:
        stacked = torch.stack([group[index] for group in weights])
        return torch.cat([stacked[:, hidden * gate : hidden * (gate + 1)] for gate in order], 1)

    attributes: dict[str, Any] = {"hidden_size": hidden}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    if kind == "gru":
        attributes["linear_before_reset"] = 1
    if kind == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    bias = torch.cat([gates(2), gates(3)], 1) if len(weights[0]) > 2 else None
    output, *final = torch.onnx.ops.symbolic_multi_out(
        operator,
        (x, gates(0), gates(1), bias, None if lengths is None else lengths.int(), *states),
        attributes,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(x.shape[0], directions, x.shape[1], hidden), *(state.shape for state in states)],
        version=OPSET,
    )
    return [output.transpose(1, 2).flatten(2), *final]


def _projected(
    x: Tensor, weights: Sequence[Weights], states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """ONNX's LSTM has no projection, so this one is unrolled, which fixes the length."""
    outputs, hiddens, cells = [], [], []
    for direction, (from_input, from_hidden, *biases, projection) in enumerate(weights):
        hidden, cell = (state[direction] for state in states)
        driven = functional.linear(x, from_input, biases[0] + biases[1] if biases else None)
        steps = []
        for step, drive in list(enumerate(driven.unbind()))[:: -1 if direction else 1]:
            before = hidden, cell
            enter, keep, candidate, emit = (drive + hidden @ from_hidden.T).chunk(4, 1)
            cell = keep.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
            hidden = (emit.sigmoid() * cell.tanh()) @ projection.T
            if lengths is not None:
                going = (step < lengths)[:, None]
                hidden, cell = hidden.where(going, before[0]), cell.where(going, before[1])
            steps.append(hidden)
        outputs.append(torch.stack(steps[::-1] if direction else steps))
        hiddens.append(hidden)
        cells.append(cell)
    return [torch.cat(outputs, 2), torch.stack(hiddens), torch.stack(cells)]
