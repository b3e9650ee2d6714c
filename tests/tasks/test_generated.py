from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from quantize_tool.tasks.transcription import Transcription


@pytest.mark.parametrize(
    ("given", "margin", "temperature"),
    [("input_values", 15, 4), ("input_values", 2, 1), ("decoder_input_ids", 15, 1)],
)
def test_the_scores_of_frames_are_softened_by_how_sure_they_are(given, margin, temperature):
    logits = margin * F.one_hot(torch.randint(32, (2, 50)), 32).float()
    clues = SimpleNamespace(name="logits", values=logits, inputs={given: None})
    assert Transcription.for_output(clues).temperature == temperature
