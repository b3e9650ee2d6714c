"""Capturing checks each graph against the model itself, and export each file against its graph."""

import numpy as np
import onnx
import pytest
import torch

import quantize_tool as qt
from quantize_tool import inputs
from quantize_tool.hub.generating import entries
from quantize_tool.hub.generating.files import GeneratingFiles
from quantize_tool.hub.generating.rehearsal import Rehearsal
from quantize_tool.runtime.steps import DECODER_FILE, CachedSteps, open_steps
from quantize_tool.targets.registry import find_target

transformers = pytest.importorskip("transformers")
from tests import generating_models as tiny  # noqa: E402


def files_of(model):
    return GeneratingFiles.of(inputs.LoadedModel(model))


def copied_caches(graph):
    """The encoder's keys and values that a node passes on as they are."""
    branches = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    nodes = [node for each in (graph, *branches) for node in each.node]
    readers = [node for node in nodes if any(".encoder." in name for name in node.input)]
    assert readers
    return [node.input for node in readers if node.op_type in ("Identity", "Concat", "Slice")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Qwen2ForCausalLM", "GPT2LMHeadModel"])
def test_a_step_takes_and_gives_a_key_and_a_value_for_each_layer(kind):
    (entry,) = files_of(tiny.model(kind)).entry_points.values()
    caches = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    pasts = [f"past_key_values.{name}" for name in caches]
    assert list(entry.example) == ["input_ids", "attention_mask", "position_ids", *pasts]
    assert entry.captured.interface.output_names == ("logits", *(f"present.{n}" for n in caches))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target"), [("Gemma3ForCausalLM", "portable"), ("MarianMTModel", "standard")]
)
def test_the_steps_of_the_files_are_the_fitted_models_whole_pass(
    kind, target, tmp_path, monkeypatch
):
    model, example = tiny.model(kind), tiny.example(kind)
    converted, files = qt.convert(model, example, "int4").eval(), files_of(model)
    files.write(converted, find_target(target), tmp_path)
    tokens = torch.randint(4, 20, (2, tiny.WINDOW + 3), generator=torch.Generator().manual_seed(0))
    steps, sources = open_steps(tmp_path), example if "decoder_input_ids" in example else {}
    steps.start({name: x.numpy() for name, x in sources.items()})
    found = np.concatenate([steps.step(column.numpy()) for column in tokens.split(1, 1)], 1)
    feed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    expected = converted(**(example | {"decoder_input_ids": tokens} if sources else feed)).logits
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3 if target == "portable" else 0.2)

    if sources:
        assert not copied_caches(onnx.load(tmp_path / DECODER_FILE).graph)

    def forgetful(self, tokens, mask=None, step=CachedSteps.step):
        return step(self, tokens if tokens.shape[1] > 1 else tokens // 2, mask)

    monkeypatch.setattr(CachedSteps, "step", forgetful)
    with pytest.raises(qt.ValidationError, match="cached steps differ from a whole pass"):
        files._check_steps(converted, find_target(target), tmp_path, False)


@pytest.mark.slow
def test_a_graph_that_is_wrong_only_beyond_the_window_is_refused(monkeypatch):
    model = tiny.model("MistralForCausalLM", sliding_window=150, num_hidden_layers=1)
    assert Rehearsal.of(model, None).tokens.shape[1] > 152

    def without_window(model, feed, step=entries.decoder_step):
        model.config.sliding_window = None
        return step(model, feed)

    monkeypatch.setattr(entries, "decoder_step", without_window)
    with pytest.raises(qt.InputError, match=r"MistralForCausalLM cannot .* differ from a whole"):
        files_of(model)


def test_a_cache_of_another_kind_is_refused_by_name():
    config = transformers.MambaConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1)
    with pytest.raises(qt.InputError, match=r"MambaForCausalLM cannot .* keeps its state in"):
        files_of(transformers.MambaForCausalLM(config).eval())
