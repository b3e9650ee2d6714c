import torch

from quantize_tool.fitting.augmenting import augment, with_swapped_tokens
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


def test_a_fifth_of_the_words_are_swapped_but_no_marker_or_padding():
    torch.manual_seed(0)
    tokens, mask = torch.randint(100, 900, (40, 30)), torch.ones(40, 30, dtype=torch.long)
    tokens[:, 0], tokens[:, 9] = 1, 2
    tokens[:5, 20:] = mask[:5, 20:] = 0
    given = [FeedBatch({"input_ids": tokens.clone(), "attention_mask": mask}, None)]
    (swapped,) = (batch.feed["input_ids"] for batch in with_swapped_tokens(given))
    changed = swapped != tokens
    assert torch.equal(given[0].feed["input_ids"], tokens)
    assert 0.15 < changed[tokens >= 100].float().mean() < 0.25
    assert not changed[tokens < 100].any()
    assert torch.isin(swapped[changed], tokens[tokens >= 100]).all()
