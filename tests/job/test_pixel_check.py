import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quantize_tool.inputs import LoadedModel, Split
from quantize_tool.job.opening import open_job
from quantize_tool.job.preflight import check_job
from quantize_tool.job.sources import Sources
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener, RecordingListener
from quantize_tool.training.settings import Settings
from tests.conversion_checks import Net

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
TRAINED_ON = {
    "0..1": lambda x: x / 255,
    "0..255": lambda x: x.float(),
    "-1..1": lambda x: x / 127.5 - 1,
    "imagenet": lambda x: (x / 255 - MEAN) / STD,
    "bgr": lambda x: x.flip(1) / 255,
    "its own": lambda x: (x / 255 - 0.5) / 0.11,
}


def pictures(count=128, seed=0):
    """Four coloured patterns under noise. Reversing the channels turns each into another."""
    half = F.interpolate(torch.randn(2, 3, 2, 2, generator=torch.manual_seed(9)), 8)
    labels = torch.randint(4, (count,), generator=torch.manual_seed(seed))
    pixels = 127 + 18 * torch.cat([half, half.flip(1)])[labels] + 22 * torch.randn(count, 3, 8, 8)
    return pixels.clamp(0, 255).byte(), labels


@functools.cache
def trained(scaling, has_norm=True, divisor=1):
    x, y = pictures(256, seed=1)
    x, norm = TRAINED_ON[scaling](x), nn.BatchNorm2d(8) if has_norm else nn.Identity()
    body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), norm, nn.ReLU(), nn.Flatten(), nn.Linear(72, 4))
    model = Net(lambda m, x: m.body(x / divisor), body=body)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(120):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if step < 80:  # The statistics then settle.
            optimizer.step()
    return model.eval()


def opened(model, data, **flags):
    notebook = RecordingListener(Listener())
    roles = data if isinstance(data, dict) else {Split.TRAINING: data}
    job = open_job(Sources("model", data=roles, **flags), LoadedModel(model), notebook, False)
    check_job(job, Settings(), notebook)
    return job, " ".join(notebook.notes)


def fed(job):
    return job.rows(Split.TRAINING).take(range(128)).args[0]


@pytest.mark.parametrize("scaling", ["0..1", "0..255", "-1..1", "imagenet"])
def test_batch_norm_shows_the_scaling_without_labels(scaling):
    x, _ = pictures()
    job, notes = opened(trained(scaling), x)
    torch.testing.assert_close(fed(job), TRAINED_ON[scaling](x), atol=1e-4, rtol=1e-4)
    assert ("read again" in notes) == (scaling != "0..1")


def test_a_model_that_divides_its_pixels_gets_them_raw_and_the_file_says_so():
    x, _ = pictures()
    job, _ = opened(trained("0..255", has_norm=False, divisor=255), x)
    torch.testing.assert_close(fed(job), x.float())
    assert job.metadata["preprocessing"]["std"] == pytest.approx((1 / 255,))


@pytest.mark.parametrize("is_labelled", [False, True])
def test_raw_pixels_show_without_batch_norm(is_labelled):
    x, y = pictures()
    # As if trained on 0..255: the first layer itself undoes the scale.
    model = copy.deepcopy(trained("-1..1", has_norm=False))
    first = model.body[0]
    first.bias.data -= first.weight.data.sum((1, 2, 3))
    first.weight.data /= 127.5
    job, _ = opened(model, (x, y) if is_labelled else x)
    torch.testing.assert_close(fed(job), x.float())


def test_labels_show_the_order_of_the_channels_unless_it_is_stated():
    x, y = pictures()
    job, _ = opened(trained("bgr"), (x, y))
    torch.testing.assert_close(fed(job), x.flip(1) / 255)
    assert job.metadata["preprocessing"]["bgr"]
    torch.testing.assert_close(fed(opened(trained("bgr"), (x, y), channel_order="rgb")[0]), x / 255)


def test_an_unusual_scaling_stops_with_flags_that_fit():
    with pytest.raises(InputError, match=r"fits these rows is --mean 0\.[45]\S+ --std 0\.1"):
        opened(trained("its own"), pictures())
    assert "unlike" not in opened(trained("its own"), pictures(), mean=[0.5], std=[0.11])[1]


def test_rows_for_scoring_stop_the_run_and_do_not_shape_it():
    data = {Split.TRAINING: pictures()[0], Split.EVALUATION: pictures(seed=2)}
    with pytest.raises(InputError, match=r"--eval-data.*accuracy is.*--channel-order bgr"):
        opened(trained("bgr", has_norm=False), data)


def test_flags_in_the_wrong_unit_stop():
    with pytest.raises(InputError, match=r"--mean 0\.485"):
        opened(trained("imagenet"), pictures()[0], mean=[124, 116, 104], std=[58])


def test_floats_that_were_not_scaled_stop():
    x, _ = pictures()
    with pytest.raises(InputError, match="--mean 0 --std 1"):
        opened(trained("0..1"), x.float())
    with pytest.raises(InputError, match="another scale"):
        opened(trained("-1..1"), x - 127.5)


@pytest.mark.parametrize("has_norm", [False, True])
def test_dim_pictures_and_untrained_models_raise_no_alarm(has_norm):
    x, _ = pictures()
    untrained = nn.Sequential(
        nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4) if has_norm else nn.ReLU(), nn.Flatten()
    )
    for model, rows in ((trained("0..1", has_norm), (x * 0.7).byte()), (untrained.eval(), x)):
        torch.testing.assert_close(fed(opened(model, rows)[0]), rows / 255)
