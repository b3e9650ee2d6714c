"""The matrices that stay in float because no quantizer can take them, each with its reason."""

from collections.abc import Mapping

from torch import Tensor, fx, nn

from quantize_tool.capture.nodes import ancestors, op_name, reachable, tensor_of
from quantize_tool.capture.operators import OPTIONAL_KINDS, weight_operands
from quantize_tool.capture.site import Site
from quantize_tool.capture.site_finding import find_calls, is_view, layer_name
from quantize_tool.capture.tracing import Trace


def unquantizable(
    trace: Trace, state: Mapping[str, Tensor], sites: Mapping[str, Site]
) -> dict[str, tuple[int, str]]:
    """Each such matrix's size and reason, by layer name."""
    sizes = {name: t.numel() for name, t in state.items() if isinstance(t, nn.Parameter)}
    calls = [call for call in find_calls(trace, sizes) if call.role.kind not in OPTIONAL_KINDS]
    # What only goes into a computed weight, such as a low-rank update, is quantized with it.
    roots = [call.root for call in calls if call.site in sites]
    taken = ancestors(roots)
    in_several_forms = {call.parameter for call in calls if call.site not in sites}
    found = {}
    for node, name in trace.state_nodes.items():
        tensor = state[name]
        is_matrix = tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) > 1
        if name in in_several_forms:
            reason: str | None = "its layers use differently computed forms of it"
        else:
            reason = _reason(node, tensor) if is_matrix and node not in taken else None
        if reason:
            found[layer_name(name)] = (tensor.numel(), reason)
    return found


def _reason(node: fx.Node, tensor: Tensor) -> str | None:
    views = reachable([node], lambda view: filter(is_view, view.users))
    users = {user for view in views for user in view.users if tensor_of(user) is not None}
    is_weight = any(
        role.kind != "elementwise" and operand in views
        for user in users
        for role, operand in weight_operands(user)
    )
    if not isinstance(tensor, nn.Parameter):
        return "a constant, not a parameter" if is_weight else None
    if not node.users:
        return "not used at inference, so not in the file"
    if is_weight:
        return "its layer does not depend on the model's inputs"
    operators = ", ".join(sorted({op_name(user) for user in users - views}))
    return f"used by {operators or 'a nested graph'}, not as a layer's weight"
