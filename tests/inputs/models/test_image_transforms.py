"""Images reach a library's model as that library prepares them, and the metadata says how."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from quantize_tool.inputs import ImagePreprocessing, ModelSource, loaded_from, merge_preprocessing

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
SQUARE = {"height": 40, "width": 40}


@pytest.fixture
def photo():
    Path("set").mkdir()
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((120, 80), Image.Resampling.BICUBIC)
    image.save("set/a.png")
    return image


@pytest.fixture
def check(data_from, photo):
    def compare(preprocessing, expected):
        loaded = data_from("set", preprocessing=preprocessing)
        torch.testing.assert_close(loaded.data.take([0]).args[0][0], expected)
        published = json.loads(json.dumps(loaded.preprocessing.metadata()))
        if published.get("fit") != "other":
            described = ImagePreprocessing(**published | {"size": tuple(published["size"])})
            found = data_from("set", preprocessing=described).data.take([0]).args[0][0]
            assert (found - expected).abs().mean() * max(described.std) < 0.015
        return published

    return compare


def save_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("vision")


@pytest.mark.parametrize(
    ("family", "fields", "published"),
    [
        ("ViT", {"size": SQUARE}, {"mean": [0.5] * 3, "crop_ratio": None}),
        ("ViT", {"size": SQUARE, "do_rescale": False}, {}),
        ("MobileViT", {"size": {"shortest_edge": 48}, "crop_size": SQUARE}, {"bgr": True}),
        ("ConvNext", {"size": {"shortest_edge": 224}}, {"crop_ratio": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}, {"crop_ratio": None}),
        ("Levit", {}, {"crop_ratio": 0.875, "std": [0.229, 0.224, 0.225]}),
        ("PoolFormer", {}, {"size": [224, 224]}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True}, {}),
        ("DeiT", {}, {"fit": "stretch", "crop_ratio": 0.875}),
        ("Detr", {"size": {"shortest_edge": 40, "longest_edge": 99}}, {"fit": "within"}),
        ("Sam", {"size": {"longest_edge": 40}, "pad_size": SQUARE}, {"fit": "other"}),
    ],
)
def test_hugging_face_processors(model_from, photo, check, family, fields, published):
    save_resnet()
    processor = getattr(transformers, f"{family}ImageProcessor")(**fields)
    processor.save_pretrained("vision")
    expected = processor(photo, return_tensors="pt")["pixel_values"][0].float()
    assert published.items() <= check(model_from("vision").preprocessing, expected).items()


def test_a_processor_nested_in_processor_config(model_from, notices):
    save_resnet()
    assert not model_from("vision").preprocessing.normalises
    assert "no usable image processor" in notices[-1]
    fields = transformers.ViTImageProcessor(
        size=SQUARE, image_mean=[0.1, 0.2, 0.3]
    ).to_json_string()
    Path("vision/processor_config.json").write_text(f'{{"image_processor": {fields}}}')
    assert model_from("vision").preprocessing.mean == pytest.approx((0.1, 0.2, 0.3), abs=1e-6)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_crops(photo, check, crop_mode):
    overlay = {"crop_mode": crop_mode, "crop_pct": 0.8}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    check(loaded_from(model).preprocessing, transform(photo))


def test_a_timm_model_wrapped_by_transformers(model_from, photo, check):
    model = timm.create_model("test_resnet")
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", pretrained_cfg=model.pretrained_cfg
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained("vision")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    check(model_from("vision").preprocessing, transform(photo))


def test_torchvision_segmentation_does_not_crop(model_from, photo, check):
    loaded = model_from("torchvision:lraspp_mobilenet_v3_large", weights=None)
    weights = torchvision.models.get_model_weights("lraspp_mobilenet_v3_large").DEFAULT
    assert check(loaded.preprocessing, weights.transforms()(photo))["size"] == [520, 780]
    assert loaded.task_hint == "segmentation"


def test_a_flag_overrides_the_librarys_transform(batch_from, photo):
    preprocessing = replace(ImagePreprocessing((8, 8)), channels=3).done_by(lambda _: 1 / 0)
    merged = merge_preprocessing(preprocessing, (80, 120), None, None)
    expected = torch.tensor(np.array(photo)).permute(2, 0, 1) / 255
    torch.testing.assert_close(batch_from("set", preprocessing=merged).args[0][0], expected)


def test_googlenet_transforms_its_input_as_its_published_weights_need(model_from):
    model = torchvision.models.googlenet(aux_logits=False, init_weights=False)
    torch.save(model.state_dict(), "m.pt")
    assert model_from("m.pt", "torchvision:googlenet", aux_logits=False).module.transform_input
    released = {"path": "m.pt", "definition": "torchvision:googlenet", "arguments": {}}
    assert ModelSource.from_json(released, "c").arguments == {"transform_input": False}
    assert ModelSource.from_json(released | {"weights_key": None}, "c").arguments == {}
