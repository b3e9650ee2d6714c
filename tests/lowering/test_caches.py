"""The passes on a decoder with a cache: what they fuse, and what only looks alike."""

from collections import Counter

import numpy as np
import onnx
import pytest

import quantize_tool as qt
from quantize_tool import inputs
from quantize_tool.hub.generating.files import GeneratingFiles
from quantize_tool.runtime.spare_room import roomy_caches
from quantize_tool.runtime.steps import MODEL_FILE, open_steps
from quantize_tool.targets.registry import find_target
from tests import generating_models
from tests.cached_graphs import fused, logits_of, plain_decoder, saved

ROTARY, PLAIN = "CachedAttention_masked_rotary", "CachedAttention_masked"
CASES = {
    "usual": ([], ["RmsNorm", ROTARY]),
    "other half negated": ([("Neg(qsecond)", "Neg(qfirst)")], ["RmsNorm", PLAIN]),
    "other angles": ([("Mul(kswapped, sin)", "Mul(kswapped, cos)")], ["RmsNorm", PLAIN]),
    "mean of tokens": ([("squares, last", "squares, one")], [ROTARY]),
    "fourth powers": ([("square = {2}", "square = {4}")], [ROTARY]),
    "heads first": (
        [("back = Transpose<perm=[0, 2, 1, 3]>", "back = Identity"), ("{0, 0, 64}", "{0, -1, 64}")],
        ["RmsNorm", ROTARY],
    ),
    "all heads repeated at once": (
        [("keys, two", "keys, one"), ("values, two", "values, one"), ("1, 1, 2, 1", "1, 2, 1, 1")],
        ["RmsNorm", "Attention_masked"],
    ),
    "new before old": ([("(past_key, kr)", "(kr, past_key)")], ["RmsNorm", "Attention_masked"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fused_graph_gives_the_same(case, tmp_path):
    changes, expected = CASES[case]
    plain = plain_decoder(*changes)
    model = fused(plain)
    assert [node.op_type for node in model.graph.node if node.domain] == expected
    wanted = logits_of(open_steps(saved(plain, tmp_path / "plain")))
    folder = saved(model, tmp_path / "fused")
    for kernels in (False, None):
        np.testing.assert_allclose(
            logits_of(open_steps(folder, kernels=kernels)), wanted, atol=2e-5
        )


def test_attention_reads_its_columns_from_the_one_projection():
    operators = {node.op_type for node in fused(plain_decoder()).graph.node}
    assert operators.isdisjoint({"Split", "Transpose", "Reshape", "Concat", "Expand"})


@pytest.mark.slow
def test_a_layer_of_llama_is_eight_nodes(tmp_path):
    """Writing the file validates it."""
    source = generating_models.save("LlamaForCausalLM", tmp_path / "source")
    loaded = inputs.load_model(inputs.ModelSource(str(source)), trust=False, notify=print)
    files = GeneratingFiles.of(loaded)
    example = {"input_ids": files.rehearsal.tokens[:, :8]}
    model = qt.convert(loaded.module, example, "int4", activations="int8", quantize_all=True)
    files.write(model.eval(), find_target(), tmp_path)
    file = onnx.load(tmp_path / MODEL_FILE)
    kinds = [
        node.op_type.split("To")[0] for node in file.graph.node if node.domain == "quantize_tool"
    ]
    assert Counter(kinds) == {"RmsNorm": 5, "Floats": 9, ROTARY: 2, "Gate_silu": 2}
    shapes = {layer.name: layer.weight_shape for layer in qt.read_layers(tmp_path / MODEL_FILE)}
    assert [shapes[f"model.layers.1.self_attn.{x}_proj"][0] for x in "qkv"] == [32, 16, 16]
    # The mask is made from the length of one of them.
    assert len(roomy_caches(file)) == 3
