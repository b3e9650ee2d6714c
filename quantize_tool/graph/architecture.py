"""Facts about a model's graph from which the training defaults follow."""

import math
from typing import NamedTuple

from torch import fx

from quantize_tool.capture.batch_axis import TRACED_ROWS
from quantize_tool.capture.nodes import arguments, example_shape, op_name, tensor_of
from quantize_tool.capture.operators import OPTIONAL_KINDS
from quantize_tool.graph.model import QuantizedModel, graph_of
from quantize_tool.support.products import LEAST_MATRIX

LAYER_NORMS = ("layer_norm", "rms_norm")
#: A batch's outputs, such as a language model's scores, are held several times over.
_MOST_OUTPUT_VALUES = 1 << 25
#: The same for the largest input of any layer.
_MOST_INPUT_VALUES = 1 << 25


def nodes_named(model: QuantizedModel, *names: str) -> list[fx.Node]:
    return [node for node in graph_of(model).trace.module.graph.nodes if op_name(node) in names]


def tracked_norms(model: QuantizedModel) -> list[fx.Node]:
    """The BatchNorm calls that have running statistics."""
    statistics = {
        node: arguments(node)["running_mean"] for node in nodes_named(model, "batch_norm")
    }
    return [node for node, mean in statistics.items() if mean and mean.op == "placeholder"]


def is_transformer(model: QuantizedModel) -> bool:
    """Whether it has attention, or the LayerNorm stack of a network that is trained like one."""
    has_attention = bool(nodes_named(model, "scaled_dot_product_attention"))
    return has_attention or len(nodes_named(model, *LAYER_NORMS)) > max(
        1, len(tracked_norms(model))
    )


def values_per_row(node: fx.Node) -> float:
    return abs(math.prod(example_shape(node))) / TRACED_ROWS


def work_per_row(model: QuantizedModel) -> float:
    """Roughly the multiply-adds of one forward pass on one row of the example."""
    total = 1.0
    for call in model.quantization.eval_graph.calls:
        site = model.quantization.sites[call.site]
        if call.role.kind == "recurrent":
            steps = values_per_row(call.node.all_input_nodes[0]) / site.shape[1]
            total += site.size * max(1.0, steps)
        elif call.role.kind not in ("embedding", *OPTIONAL_KINDS):
            # Each value of a product with a stack of matrices comes from one of them.
            stack = math.prod(site.shape[:-2]) if call.role.is_general else 1
            total += values_per_row(call.node) * site.size / site.channels / stack
    return total


class RowBudget(NamedTuple):
    """A count of multiply-adds of forward passes, not a time, so that runs are repeatable."""

    work: float
    fewest_rows: int
    most_rows: int

    def rows_of(self, model: QuantizedModel) -> int:
        return int(min(max(self.work / work_per_row(model), self.fewest_rows), self.most_rows))


def widest_input(model: QuantizedModel) -> float:
    """The most values that any layer reads for one row."""
    calls = [call for call in model.quantization.eval_graph.calls if call.role.input]
    inputs = [arguments(call.node)[call.role.input or ""] for call in calls]
    return max((values_per_row(node) for node in inputs), default=1.0)


def default_batch_size(model: QuantizedModel) -> int:
    return 64 if work_per_row(model) < 1e8 else 32


def batch_size_for_outputs(model: QuantizedModel) -> int:
    """The default, or fewer rows where their outputs are large."""
    outputs = model.quantization.eval_graph.trace.module.graph.output_node().all_input_nodes
    values = sum(values_per_row(node) for node in outputs if tensor_of(node) is not None)
    return min(default_batch_size(model), max(1, int(_MOST_OUTPUT_VALUES / max(values, 1))))


def scoring_batch_size(model: QuantizedModel) -> int:
    """Fewer still where a layer's input is large, as a recording's first ones are."""
    rows = int(_MOST_INPUT_VALUES / max(widest_input(model), 1))
    return min(batch_size_for_outputs(model), max(1, rows))


def has_large_linear(model: QuantizedModel) -> bool:
    """Whether it is a float model whose time goes to large Linear layers."""
    sites = model.quantization.sites.values()
    large = sum(site.kind == "linear" and site.size >= LEAST_MATRIX for site in sites)
    return large > 1 and not model.quantization.plan


def suits_channels_last(model: QuantizedModel) -> bool:
    """Whether it has convolutions, which train a quarter faster so, and no strided views."""
    graphs = model.quantization.eval_graph, model.quantization.train_graph
    names = {op_name(node) for graph in graphs for node in graph.trace.module.graph.nodes}
    return "conv2d" in names and not names & {"view", "view_as", "as_strided"}
