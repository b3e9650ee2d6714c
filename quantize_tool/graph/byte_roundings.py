"""Round values where the int8 kernels of ONNX runtimes do, so that all compute the same.

Such a kernel takes bytes and gives bytes. So a convolution's result is rounded at once, and also
before a residual or a curved activation. A value has one rounding, which all its readers share:
that of a convolution which reads it, if there is one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from quantize_tool.capture.nodes import (
    arguments,
    example_shape,
    op_name,
    reachable,
    tensor_of,
    value_users,
    writers_of,
)
from quantize_tool.capture.site import Call
from quantize_tool.capture.tracing import Trace
from quantize_tool.formats.levels import InputKind
from quantize_tool.graph.quantizer_nodes import (
    activation_of,
    insert_quantizer,
    quantize_input,
    whole_sum,
)
from quantize_tool.schemes.byte_grids import Bounds

#: End the names of a layer's own roundings: before a residual or a curved activation, and after.
SUM_SUFFIX, OUTPUT_SUFFIX = "#sum", "#output"
#: Below these inputs an activation gives zero, or within 0.003 of it, so no levels are spent there.
FLOORS = {"hardswish": -3.0, "silu": -8.0, "gelu": -4.0}
#: Steps after a convolution that fold into its node.
FOLDED = {"batch_norm", "dropout", "feature_dropout"}
#: Rounding before one of these gives the same as rounding after it.
_POOLS = {"max_pool1d", "max_pool2d", "max_pool3d"}
_MOVES = {*_POOLS, "cat", "concat"}


def call_of(rounding: str) -> str:
    """The call that a rounding is named after."""
    return rounding.removesuffix(SUM_SUFFIX).removesuffix(OUTPUT_SUFFIX)


class Grid(NamedTuple):
    """What a rounding's quantizer is made from."""

    kind: InputKind
    channels: int
    bounds: Bounds


class RoundedSum(NamedTuple):
    """A convolution's sum that is rounded as that of an int8 kernel is."""

    channels: int
    #: The name of the quantizer that does so.
    rounding: str


@dataclass(frozen=True)
class ByteRoundings:
    #: By the name of each quantizer.
    grids: Mapping[str, Grid] = field(default_factory=dict)
    #: By call, the other call whose input it shares.
    owners: Mapping[str, str] = field(default_factory=dict)
    #: By call.
    sums: Mapping[str, RoundedSum] = field(default_factory=dict)


def round_to_bytes(
    trace: Trace,
    calls: Sequence[Call],
    kinds: Mapping[str, InputKind],
    exact: set[str],
    like: ByteRoundings | None,
) -> ByteRoundings:
    """Insert the roundings into the trace's graph.

    Args:
        trace: The graph to change.
        calls: All of its layers.
        kinds: By call, the bytes that a convolution takes.
        exact: The calls whose result stays as it is.
        like: What the eval graph gave. A train graph uses no other quantizers than it.
    """
    return _Rounder(trace, calls, kinds, like).run(exact)


def stays_on_bytes(node: fx.Node) -> bool:
    """Whether the step fuses into a convolution on bytes before it, or works on its bytes."""
    is_affine = op_name(node) == "mul" and not _is_product_of_images(node)
    names = {*FOLDED, *FLOORS, *_MOVES, "add"}
    return is_affine or op_name(node) in names or activation_of(node) is not None


def _is_product_of_images(node: fx.Node) -> bool:
    shapes = [example_shape(x) for x in node.all_input_nodes if tensor_of(x) is not None]
    return sum(len(shape) == len(example_shape(node)) and shape[0] != 1 for shape in shapes) > 1


class _Rounder:
    def __init__(
        self,
        trace: Trace,
        calls: Sequence[Call],
        kinds: Mapping[str, InputKind],
        like: ByteRoundings | None,
    ) -> None:
        self._kinds, self._like = dict(kinds), like
        self._convolutions = {call.node: call.name for call in calls if call.name in kinds}
        self._float_layers = {
            call.node for call in calls if "conv" in call.role.kind and call.name not in kinds
        }
        self._varying = reachable(trace.input_nodes, value_users)
        self._graph = trace.module.graph
        self._grids: dict[str, Grid] = {}
        self._owners: dict[str, str] = {}
        #: By the node of each sum that is added to something, its layer.
        self._sums: dict[fx.Node, str] = {}

    def run(self, exact: set[str]) -> ByteRoundings:
        for node, name in self._convolutions.items():
            self._round_input(node, name)
        sums = {}
        for node, name in self._convolutions.items():
            total = self._end_of_folding(node)
            if name not in exact and (rounded := self._round_result(total, name)):
                sums[name] = RoundedSum(example_shape(total)[1], str(rounded.args[1]))
                if self._like is None:  # Only the eval graph has constants to be exact by.
                    _follow(total, whole_sum, name)
        for node in list(self._graph.nodes):
            if _is_residual_sum(node) and not self._sums.keys().isdisjoint(node.all_input_nodes):
                self._round_residual_sum(node)
        return ByteRoundings(self._grids, self._owners, sums)

    def _round_input(self, convolution: fx.Node, name: str) -> None:
        x, kind = arguments(convolution)["input"], self._kinds[name]
        earlier = (node for node in self._roundings_of(x) if self._kind_of(node) == kind)
        if (rounded := next(earlier, None)) and _lasts(x, rounded):
            self._owners[name] = str(rounded.args[1])
        else:
            name = self._like.owners.get(name, name) if self._like else name
            self._grids[name] = Grid(kind, example_shape(x)[1], _bounds_of(x))
            rounded = insert_quantizer(convolution, quantize_input, name, x)
        convolution.replace_input_with(x, rounded)

    def _end_of_folding(self, node: fx.Node) -> fx.Node:
        while len(users := value_users(node)) == 1:
            is_affine = op_name(users[0]) in ("add", "mul") and all(
                other is node or (other not in self._varying and _is_per_channel(other, node))
                for other in users[0].all_input_nodes
            )
            if not is_affine and op_name(users[0]) not in FOLDED:
                break
            node = users[0]
        return node

    def _round_result(self, total: fx.Node, name: str) -> fx.Node | None:
        """Returns the rounding that comes before anything but a ReLU or a move, if one does."""
        step = next(iter(users)) if len(users := value_users(total)) == 1 else None
        if step is None or not (op_name(step) in FLOORS or _is_residual_sum(step)):
            return self._round_for_all(_past_relu(total), name)
        bounds = Bounds(FLOORS.get(op_name(step), Bounds.low))
        if (rounded := self._round_after(total, name + SUM_SUFFIX, bounds)) is None:
            return None
        if op_name(step) in FLOORS:
            self._round_for_all(step, name)
        else:
            self._sums[rounded] = name
        return rounded

    def _round_residual_sum(self, add: fx.Node) -> None:
        """A shortcut that some convolution rounds comes as its bytes, and bytes add up to bytes."""
        for operand in add.all_input_nodes:
            earlier = (n for n in self._roundings_of(operand) if n < add and _lasts(operand, n))
            if operand.target is not quantize_input and (rounded := next(earlier, None)):
                add.replace_input_with(operand, rounded)
        if all(self._kind_of(operand) for operand in add.all_input_nodes):
            name = next(self._sums[x] for x in add.all_input_nodes if x in self._sums)
            self._round_for_all(_past_relu(add), name)

    def _round_for_all(self, y: fx.Node, name: str) -> fx.Node | None:
        """Let all readers take `y` rounded: as a convolution among them does, or else anew.

        It gets no rounding of its own if it is an output, or the input of a float convolution.
        """
        users = value_users(y)
        if len(users) == 1 and op_name(users[0]) in _MOVES:
            if self._roundings_of(last := _past_moves(y)):
                return self._round_for_all(last, name)
            if op_name(users[0]) in _POOLS:
                return self._round_for_all(users[0], name)
            users = value_users(last)
        shared = next(iter(self._roundings_of(y)), None)
        if shared is not None and _lasts(y, y):
            y.append(shared)
            for user in value_users(y):
                if user is not shared:
                    user.replace_input_with(y, shared)
            return shared
        if any(user.op == "output" or user in self._float_layers for user in users):
            return None
        return self._round_after(y, name + OUTPUT_SUFFIX, _bounds_of(y))

    def _round_after(self, y: fx.Node, name: str, bounds: Bounds) -> fx.Node | None:
        if self._like and name not in self._like.grids:
            return None
        self._grids[name] = Grid("uint8", example_shape(y)[1], bounds)
        return _follow(y, quantize_input, name)

    def _kind_of(self, node: fx.Node) -> InputKind | None:
        grid = self._grids.get(str(node.args[1])) if node.target is quantize_input else None
        return grid.kind if grid else None

    def _roundings_of(self, x: fx.Node) -> list[fx.Node]:
        """The finest first."""
        found = sorted(user for user in x.users if self._kind_of(user))
        return sorted(found, key=lambda node: self._kind_of(node) != "uint8")


def _follow(y: fx.Node, function: Any, name: str) -> fx.Node:
    """Put a new node between a value and all its readers."""
    users, node = value_users(y), insert_quantizer(y.next, function, name, y)
    for user in users:
        user.replace_input_with(y, node)
    return node


def _lasts(value: fx.Node, since: fx.Node) -> bool:
    """Whether nothing writes to the value's memory from there on."""
    return not any(writer > since for writer in writers_of(value))


def _is_residual_sum(node: fx.Node) -> bool:
    operands = node.all_input_nodes
    if op_name(node) != "add" or len(operands) != 2 or arguments(node).get("alpha") != 1:
        return False
    return len({str(getattr(tensor_of(x), "shape", None)) for x in (node, *operands)}) == 1


def _is_per_channel(constant: fx.Node, y: fx.Node) -> bool:
    sizes = example_shape(constant) if tensor_of(constant) is not None else ()
    channel_axis = len(example_shape(y)) - 2
    return all(size == 1 or axis == channel_axis for axis, size in enumerate(reversed(sizes)))


def _past_relu(node: fx.Node) -> fx.Node:
    users = value_users(node)
    return users[0] if len(users) == 1 and activation_of(users[0]) in ("relu", "relu6") else node


def _past_moves(node: fx.Node) -> fx.Node:
    while len(users := value_users(node)) == 1 and op_name(users[0]) in _MOVES:
        node = users[0]
    return node


def _bounds_of(y: fx.Node) -> Bounds:
    return Bounds(high=6.0) if activation_of(y) == "relu6" else Bounds()
