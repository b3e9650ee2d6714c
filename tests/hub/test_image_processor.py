import pytest
from PIL import Image

from quantize_tool import inputs
from quantize_tool.hub.image_processor import ImageProcessor
from quantize_tool.inputs.datasets.image_files import preprocessed
from tests import detectors


@pytest.mark.parametrize(("resize", "shape"), [(None, (48, 72)), ((30, 90), (30, 45))])
def test_a_detectors_processor_keeps_its_class_and_follows_the_options(resize, shape):
    pytest.importorskip("transformers")
    model, processor = detectors.detr()
    loaded = inputs.loaded_from(model, processor=processor)
    used = inputs.merge_preprocessing(loaded.preprocessing, resize, [0.1], [2])
    metadata = {"preprocessing": used.metadata(), "task": "detection"}
    saved = type(processor).from_dict(ImageProcessor.of(loaded, metadata).settings)
    image = Image.new("RGB", (150, 100), (255, 0, 51))
    (pixels,) = saved(image, return_tensors="pt")["pixel_values"]
    assert pixels.shape[1:] == shape and pixels.allclose(preprocessed(image, used), atol=1e-5)
