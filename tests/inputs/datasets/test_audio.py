from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from quantize_tool.inputs import LoadedModel, load_data, options_for
from quantize_tool.support.errors import InputError

soundfile = pytest.importorskip("soundfile")
WAVE = np.arange(-8, 8) / 16


def save(name, wave=WAVE, rate=8000, subtype=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, wave, rate, subtype)


def test_every_encoding_gives_the_same_waveform(data_from, notices):
    save("set/no/stereo.WAV", np.stack([WAVE + 0.25, WAVE - 0.25], 1))
    for subtype in ("PCM_U8", "PCM_24", "FLOAT"):
        save(f"set/yes/{subtype}.wav", subtype=subtype)
    save("set/yes/short.flac", WAVE[:4])
    loaded = data_from("set")
    batch = loaded.data.take(range(5))
    assert batch.args[0].tolist() == [[*WAVE]] * 4 + [[*WAVE[:4], *[0] * 12]]
    assert (batch.labels.tolist(), loaded.class_names) == ([0, 1, 1, 1, 1], ["no", "yes"])
    assert "1 padded with silence, 1 mixed to 1 channel" in notices[-1]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2)], (1, 16)),
        ([nn.Conv1d(2, 2, 3)], (2, 16)),
        ([nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 2, 3)], (16,)),
        ([nn.Linear(10, 2)], (10,)),
    ],
)
def test_rows_take_the_shape_that_the_model_runs_on(layers, shape):
    save("set/a.wav")
    model = nn.Sequential(*layers)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    rows = load_data("set", options_for(LoadedModel(model)), trust=False, notify=print).data
    assert rows.take([0]).args[0].shape == (1, *shape)
    torch.testing.assert_close(model.state_dict(), before)
    assert model.training


def test_a_second_folder_follows_the_first(data_from):
    save("first/a.wav")
    save("second/a.wav", np.tile(WAVE, 2))
    audio = data_from("first").audio
    assert data_from("second", audio=audio).data.take([0]).args[0].tolist() == [[*WAVE]]
    with pytest.raises(InputError, match="8000 Hz, but the other data is at 16000 Hz"):
        data_from("second", audio=replace(audio, sample_rate=16000))


def test_target_recordings(batch_from):
    save("set/noisy/a.wav", WAVE + 0.125)
    save("set/clean/a.wav")
    assert batch_from("set", sample_shape=(1, 16)).labels.tolist() == [[[*WAVE]]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda name: save(name, rate=44100),
            r"mixed: set.c\.wav is at 44100 Hz.* 8000 Hz.*--sample-rate",
        ),
        (lambda name: save(name, WAVE[:0]), "no sound"),
        (lambda name: Path(name).write_text("text"), r"Cannot read the recording set.c\.wav"),
    ],
)
def test_bad_recordings_stop_the_run_at_once(data_from, write, message):
    save("set/a.wav")
    save("set/b.wav")
    write("set/c.wav")
    with pytest.raises(InputError, match=message):
        data_from("set")


def test_a_hugging_face_model_uses_its_feature_extractor(data_from, batch_from):
    transformers = pytest.importorskip("transformers")
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=8000, return_attention_mask=True
    )
    save("set/a.wav")
    save("set/b.wav", WAVE[:9])
    options = {"feature_extractor": extractor, "input_names": ("input_values", "attention_mask")}
    expected = extractor([WAVE, WAVE[:9]], sampling_rate=8000, padding=True, return_tensors="pt")
    torch.testing.assert_close(batch_from("set", **options).kwargs, {**expected}, check_dtype=False)
    extractor.sampling_rate = 16000
    assert batch_from("set", **options).kwargs["attention_mask"].sum(1).tolist() == [32, 18]
    with pytest.raises(InputError, match=r"takes 16000 Hz\. Leave out --sample-rate 8000"):
        data_from("set", sample_rate=8000, **options)


def tone(rate, seconds=0.5):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 2


def test_any_rate_and_channel_count_gives_the_same_tone(batch_from, notices):
    save("set/noisy/a.flac", np.stack([tone(44100)] * 6, 1), 44100, "PCM_24")
    save("set/clean/a.wav", tone(48000), 48000)
    save("set/noisy/b.aiff", tone(8000, 2))
    save("set/clean/b.wav", tone(16000, 2), 16000)
    batch = batch_from("set", sample_rate=16000, sample_shape=(2, 8000))
    for found in (*batch.args[0].flatten(0, 1), *batch.labels.flatten(0, 1)):
        np.testing.assert_allclose(found[200:-200], tone(16000)[200:-200], atol=1e-3)
    assert "2 resampled, 1 cut, 2 mixed to 2 channel" in notices[-1]
