import torch

from quantize_tool.fitting.augmenting import augment
from quantize_tool.support.batches import FeedBatch


def test_floats_vary_and_the_originals_and_token_numbers_do_not():
    feed = {"image": torch.rand(9, 3, 8, 8), "row": torch.rand(9, 5), "ids": torch.arange(9)}
    before = {name: x.clone() for name, x in feed.items()}
    torch.manual_seed(0)
    varied = augment(FeedBatch(feed, torch.zeros(9)))
    assert varied.labels is None
    for name, x in before.items():
        assert torch.equal(feed[name], x) and varied.feed[name].shape == x.shape
        assert torch.equal(varied.feed[name], x) == (name == "ids")
