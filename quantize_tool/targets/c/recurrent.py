"""GRU, LSTM and RNN layers, in the form that lowering gives them."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from quantize_tool.targets.c.calls import Argument, CCall, Structs
from quantize_tool.targets.c.layers import Layer, linear
from quantize_tool.targets.c.operands import Operands, Translation
from quantize_tool.targets.c.products import stored_matrix
from quantize_tool.targets.c.program import constant, new_tensor
from quantize_tool.targets.c.tensors import Tensor


@dataclass(eq=False)
class Recurrence:
    """One direction, over one sequence. `x` and `y` are `[steps, channels]`."""

    cell: str
    from_input: Layer
    from_hidden: Layer
    is_reversed: bool
    state: Tensor
    y: Tensor
    x: Tensor
    length: Tensor | None
    #: The steps before this one are left out of `y`.
    first_kept: int = 0

    def call(self) -> CCall:
        (steps, size), layers = self.y.shape, (self.from_input, self.from_hidden)
        members: dict[str, Argument] = {
            "from_input": self.from_input.struct(),
            "from_hidden": self.from_hidden.struct(),
            "cell": self.cell,
            "size": size,
            "steps": steps,
            "is_reversed": int(self.is_reversed),
            "x_step": self.x.strides[0],
            "y_step": self.y.strides[0],
            "first_kept": self.first_kept,
        }
        words = 2 * len(self.from_input.matrix.rows) + max(layer.scratch_words for layer in layers)
        y = self.y.sliced(0, range(self.first_kept, steps))
        tensors = self.state, y, self.x, self.length, new_tensor([words])
        return CCall(
            "qt_recur", [Structs("qt_recurrent", [members]), *tensors], [self.state, y], [y]
        )


def _recurrent(node: Operands) -> list[Tensor]:
    program, x, operator = node.program, node.tensor(), node.node.op_type
    (steps, sequences, _), size = x.shape, node.attribute("hidden_size")
    directions, parts = (
        1 + (node.attribute("direction") == "bidirectional"),
        1 + (operator == "LSTM"),
    )
    kind = node.attribute("activations", ["Tanh"])[0] if operator == "RNN" else operator
    biases = node.array(3, "bias")
    lengths = None if node.get(4) is None else node.tensor(4)
    # In this order, the next layer reads the directions side by side without a copy.
    y = new_tensor((steps, directions, sequences, size), (0, 2, 1, 3))
    states = new_tensor((directions, sequences, parts, size))
    for part in range(parts):
        initial = constant(0) if node.get(5 + part) is None else node.tensor(5 + part)
        program.copy(initial, states.at(2, part))
    for direction in range(directions):
        pair = (None, None) if biases is None else np.split(biases[direction], 2)
        matrices = [
            stored_matrix(weights and weights.rearranged(itemgetter(direction)))
            for weights in (node.weights(1), node.weights(2))
        ]
        for number in range(sequences):
            state, inputs = states.at(0, direction).at(0, number), x.at(1, number)
            program.operations.append(
                Recurrence(
                    f"qt_{kind.lower()}_cell",
                    linear(matrices[0], pair[0], inputs.sliced(0, range(1))),
                    linear(matrices[1], pair[1], state.sliced(0, range(1))),
                    direction == 1,
                    state,
                    y.at(1, direction).at(1, number),
                    inputs,
                    lengths and lengths.at(0, number),
                )
            )
    return [y, *(states.at(2, part) for part in range(parts))]


TRANSLATIONS: dict[str, Translation] = dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent)
