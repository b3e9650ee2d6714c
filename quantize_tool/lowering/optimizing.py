"""The PyTorch exporter's optimiser, in a time that grows only with the size of the graph."""

from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnxscript.rewriter.pattern import RewriteRule


def optimized(model: ir.Model) -> ir.Model:
    """onnxscript tries each rule on each node, and for one of them lists the whole graph anew.

    Here a rule sees only the operators in which its pattern ends.
    """
    try_rewrite, endings = RewriteRule.try_rewrite, {}

    def where_it_may_match(rule: Any, owner: Any, graph: Any, node: ir.Node, **options: Any) -> Any:
        if rule not in endings:
            identifier = rule._target_pattern.output_nodes[0].op_identifier()
            endings[rule] = identifier and identifier[1]
        if endings[rule] in (None, node.op_type):
            return try_rewrite(rule, owner, graph, node, **options)
        return None

    program = torch.onnx.ONNXProgram(model, None)
    with mock.patch.object(RewriteRule, "try_rewrite", where_it_may_match):
        program.optimize()
    return program.model
