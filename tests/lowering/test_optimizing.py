import onnx_ir as ir
import onnxscript.optimizer
from onnxscript.rewriter.pattern import RewriteRule

from quantize_tool.lowering.optimizing import optimized

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
graph (float[2, 3] x) => (float[2, 3] y) {
    swapped = Transpose <perm = [1, 0]> (x)
    back = Transpose <perm = [1, 0]> (swapped)
    once = Relu(back)
    twice = Relu(once)
    y = Sin(twice)
}
"""


def test_the_same_rules_apply_and_few_are_tried_on_another_operator(monkeypatch):
    onnxscript.optimizer.optimize_ir(expected := ir.from_onnx_text(MODEL))
    tried = []

    def noting(rule, model, graph, node, attempt=RewriteRule.try_rewrite, **options):
        tried.append(node.op_type)
        return attempt(rule, model, graph, node, **options)

    monkeypatch.setattr(RewriteRule, "try_rewrite", noting)
    found = optimized(ir.from_onnx_text(MODEL))
    assert [node.op_type for node in found.graph] == [node.op_type for node in expected.graph]
    assert len(found.graph) < 4
    assert tried.count("Sin") < 10 and "Transpose" in tried
