import torch

from quantize_tool.fitting.drawing import drawn_images, mosaics


def test_drawn_images_follow_the_seed_and_have_the_spectrum_of_photographs():
    torch.manual_seed(0)
    images = drawn_images(16, 3, 64, 96)
    torch.manual_seed(0)
    assert torch.equal(images, drawn_images(16, 3, 64, 96))
    assert images.shape == (16, 3, 64, 96) and images.min() >= 0 and images.max() <= 1
    power = torch.fft.rfft(images).abs().square().mean((0, 1, 2))
    # Along one axis, a photograph's power falls about as 1/f to 1/f².
    assert 8 < power[3] / power[24] < 200


def test_a_mosaic_is_filled_with_parts_of_the_tiles():
    tiles = torch.arange(1.0, 4).view(3, 1, 1, 1).expand(3, 2, 5, 4)
    pictures = mosaics(tiles, 20, 7, 9)
    assert pictures.shape == (20, 2, 7, 9) and pictures.unique().tolist() == [1, 2, 3]
