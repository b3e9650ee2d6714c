"""The last changes to a validated file, by which the clients can fill its inputs."""

from collections.abc import Mapping

import onnx_ir as ir

from quantize_tool.hub.generating.entries import STATES, STATES_TO_CACHE
from quantize_tool.runtime.steps import PAST, PRESENT

_IS_CACHED = "use_cache_branch"
#: A Slice ends at the end of its axis, if that comes first.
_ALL = 2**31
#: Steps between a cache and its product, whose result is as large as the cache.
_CARRIERS = ("Transpose", "Reshape", "Mul")


def to_client_form(model: ir.Model) -> None:
    graph = model.graph
    if any(value.name == STATES_TO_CACHE for value in graph.inputs):
        _merge_first_step(graph)
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            # transformers.js makes the first, empty cache by this name, with 0 for any other.
            sizes = ["batch_size" if str(size) == "batch" else size for size in value.shape]
            value.shape = ir.Shape(sizes)


def _merge_first_step(graph: ir.Graph) -> None:
    """Let `use_cache_branch` choose between the encoder's cache and its states.

    Optimum's own files have the whole decoder in each branch of an If, and a runtime then unpacks
    the weights twice. Here a later step projects one of the states, and drops the result.
    """
    inputs, outputs = ({v.name: v for v in values} for values in (graph.inputs, graph.outputs))
    is_cached = ir.val(_IS_CACHED, ir.DataType.BOOL, ir.Shape([1]))

    def add(op_type: str, name: str, *operands: ir.Value | int) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else constant(x) for x in operands]
        graph.append(node := ir.node(op_type, values, outputs=[ir.val(name)]))
        return node.outputs[0]

    def constant(number: int) -> ir.Value:
        if (name := f"number{number}") not in graph.initializers:
            tensor = ir.tensor([number], ir.DataType.INT64, name)
            graph.register_initializer(ir.val(name, const_value=tensor))
        return graph.initializers[name]

    count = add("Where", "states_to_project", is_cached, 1, _ALL)
    states = add("Slice", "projected_states", inputs[STATES], 0, count, 1)
    inputs[STATES_TO_CACHE].replace_all_uses_with(states)
    graph.inputs.remove(inputs[STATES_TO_CACHE])
    graph.inputs.append(is_cached)
    kept = add("Where", "tokens_to_keep", is_cached, _ALL, 0)
    projected = {}
    for name, past in ((name, x) for name, x in inputs.items() if str(name).startswith(PAST)):
        uses, assumed, used = list(past.uses()), past.shape, past
        if ".encoder." in str(name):
            projected[past] = outputs[PRESENT + str(name).removeprefix(PAST)]
        else:
            # Optimum has given a first step one token of zeros, as well as none.
            used = add("Slice", f"kept.{name}", past, 0, kept, 2)
        for use in uses:
            # The projections, on which a cache now depends, may take their batch size from it.
            is_batch = use.node.op_type == "Shape" and use.node.attributes.get_int("end") == 1
            use.node.replace_input_with(use.idx, inputs["input_ids"] if is_batch else used)
        assert assumed is not None
        past.shape = ir.Shape([*assumed[:2], f"past_{str(name).split('.')[2]}_length", assumed[3]])
    _branch_readers(graph, is_cached, projected)
    graph.sort()


def _branch_readers(
    graph: ir.Graph, is_cached: ir.Value, projected: Mapping[ir.Value, ir.Value]
) -> None:
    """Move each reader of these caches into an If, whose other branch reads the projections.

    An If that only passed a cache on would copy it at each step.
    """
    carriers: list[ir.Node] = []

    def branch(name: str, reader: ir.Node, swaps: Mapping[ir.Value, ir.Value]) -> ir.Graph:
        copies: dict[ir.Node, ir.Node] = {}

        def operand(value: ir.Value | None) -> ir.Value | None:
            if value is not None and (producer := value.producer()) and producer in carriers:
                return copy(producer).outputs[0]
            return value and swaps.get(value, value)

        def copy(node: ir.Node) -> ir.Node:
            if node not in copies:
                operands = [operand(x) for x in node.inputs]
                prefix = f"{name}.{reader.outputs[0].name}.{len(copies)}"
                results = [ir.val(f"{prefix}.{x.index()}", x.dtype) for x in node.outputs]
                copies[node] = ir.Node(
                    node.domain, node.op_type, operands, node.attributes, outputs=results
                )
            return copies[node]

        return ir.Graph([], copy(reader).outputs, nodes=copies.values(), name=name)

    for node in list(graph):
        if not any(x in projected or x.producer() in carriers for x in node.inputs if x):
            continue
        if node.op_type in _CARRIERS:
            carriers.append(node)
            continue
        branches = {
            "then_branch": branch("cached", node, {}),
            "else_branch": branch("first", node, projected),
        }
        choice = ir.node("If", [is_cached], branches, num_outputs=len(node.outputs))
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [choice], node.outputs, choice.outputs
        )
    graph.remove(carriers, safe=True)
