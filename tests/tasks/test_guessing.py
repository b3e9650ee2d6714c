import pytest
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForMaskedLM, BertModel, GPT2Config, GPT2LMHeadModel

import quantize_tool as qt
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.guessing import Hints, choose_task, stated_task
from tests.task_samples import task_for

torch.manual_seed(0)
LOGITS, MAPS = 5 * torch.randn(12, 4), 6 * torch.randn(12, 3, 8, 8)
IMAGES, WAVES = torch.rand(12, 1, 8, 8), torch.randn(12, 400)
CLASSES, MASKS = LOGITS.argmax(1), MAPS.argmax(1)
SEVERAL = (LOGITS > 0).float()


@pytest.mark.parametrize(
    ("outputs", "labels", "given", "last", "name"),
    [
        (LOGITS, CLASSES, None, "", "classes"),
        (LOGITS, CLASSES[:, None].float(), None, "", "classes"),
        (LOGITS, F.one_hot(CLASSES).float(), None, "", "classes"),
        (LOGITS[:, :1], SEVERAL[:, 0], None, "", "classes"),
        (LOGITS, None, None, "", "classes"),
        (LOGITS, SEVERAL, None, "", "multilabel"),
        (LOGITS.sigmoid(), None, None, "sigmoid", "multilabel"),
        (LOGITS, LOGITS, None, "", "regression"),
        (LOGITS[:, 0], None, None, "", "regression"),
        (WAVES, None, WAVES, "", "regression"),
        (IMAGES, None, IMAGES, "sigmoid", "regression"),
        (IMAGES**30, None, IMAGES**30, "sigmoid", "regression"),
        (IMAGES.repeat(1, 3, 1, 1), None, IMAGES, "", "regression"),
        (MAPS, MASKS, IMAGES, "", "segmentation"),
        (MAPS, MASKS.repeat_interleave(2, 1), torch.rand(12, 1, 16, 8), "", "segmentation"),
        (MAPS[:, :1], 255 * (MASKS == 0), IMAGES, "", "segmentation"),
        (MAPS, None, IMAGES, "", "segmentation"),
        (MAPS.softmax(1), None, IMAGES, "", "segmentation"),
        ({"logits": MAPS / 9}, None, IMAGES, "", "segmentation"),
        (F.normalize(WAVES[:, :32]), None, None, "", "embedding"),
    ],
)
def test_outputs_and_labels_decide_the_task(outputs, labels, given, last, name):
    assert task_for(outputs, labels, given, last).name == name


@pytest.mark.parametrize("outputs", [MAPS, MAPS.softmax(1), {"logits": MAPS}])
def test_the_classes_of_a_map_are_on_its_second_axis(outputs):
    task = task_for(outputs, given=IMAGES)
    assert torch.equal(task.masks(MAPS.softmax(1) if task.gives_probabilities else MAPS), MASKS)


def test_a_config_that_says_multilabel_wins_over_labels_that_look_one_hot():
    model = BertModel(BertConfig(problem_type="multi_label_classification", **BERT))
    task = task_for(LOGITS, F.one_hot(CLASSES).float(), stated=stated_task(model))
    assert task.name == "multilabel"


def test_one_row_with_two_labels_anywhere_in_the_data_means_multilabel():
    one_hot = F.one_hot(CLASSES).float()
    assert task_for(LOGITS, one_hot, all_labels=torch.cat([one_hot, SEVERAL])).name == "multilabel"


@pytest.mark.parametrize(
    ("chosen", "outputs", "labels", "cause"),
    [
        ("painting", LOGITS, None, "Unknown task='painting'. Use classes, detection"),
        ("segmentation", LOGITS, None, r"needs an image .* \[12, 4\]"),
        ("language-model", LOGITS, None, "takes tokens"),
        ("multilabel", LOGITS, CLASSES, "a 0 or a 1 for each output"),
        ("multilabel", LOGITS.softmax(1), None, "softmax"),
        ("regression", LOGITS, CLASSES, "targets shaped like the output"),
        ("classes", LOGITS, SEVERAL, "not one-hot"),
        ("classes", LOGITS[:, :1], LOGITS[:, 0], "whole numbers 0 to 1"),
        ("embedding", LOGITS[:, :1], None, "one number a row"),
    ],
)
def test_a_wrong_task_is_refused_with_its_cause(chosen, outputs, labels, cause):
    with pytest.raises(qt.InputError, match=cause):
        task_for(outputs, labels, chosen=chosen)


def test_masks_of_another_size_than_images_and_logits_are_refused():
    with pytest.raises(qt.InputError, match=r"masks are 8.6, but the images are 8.8"):
        task_for(MAPS, MASKS[..., :6], IMAGES)


def test_labels_for_the_users_own_loss_may_have_any_form():
    with pytest.raises(qt.InputError, match=r"shape \(7,\)"):
        task_for(LOGITS, torch.rand(12, 7))
    assert not task_for(LOGITS, torch.rand(12, 7), has_own_labels=True).reads_labels


BERT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT["intermediate_size"] = 16


def text_sample():
    mask = (torch.arange(9) < torch.tensor([[9], [4], [6], [7]])).long()
    return {"input_ids": torch.randint(1, 40, (4, 9)) * mask, "attention_mask": mask}


def test_a_causal_model_is_scored_on_the_next_token_as_its_own_loss_is():
    config = GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    config.use_cache = False
    model, feed = GPT2LMHeadModel(config).eval(), text_sample()
    task = choose_task(qt.convert(model, feed), FeedBatch(feed, None))
    ids = feed["input_ids"].where(feed["attention_mask"] == 1, -100)
    own = model(**feed, labels=ids)
    following = F.pad(ids[:, 1:], (0, 1), value=-100)
    assert task.name == "language-model"
    for labels in (None, feed["input_ids"], ids, following):
        found = task.label_loss({"logits": own.logits}, FeedBatch(feed, labels))
        torch.testing.assert_close(found, own.loss)


def test_a_masked_model_has_no_perplexity():
    feed = text_sample()
    model = qt.convert(BertForMaskedLM(BertConfig(**BERT)).eval(), feed)
    assert choose_task(model, FeedBatch(feed, None)).name == "classes"
    with pytest.raises(qt.InputError, match="reads later tokens"):
        choose_task(model, FeedBatch(feed, None), Hints("language-model"))


def test_padding_has_no_part_in_an_encoders_distillation_loss():
    model, feed = BertModel(BertConfig(**BERT)).eval(), text_sample()
    batch, outputs = FeedBatch(feed, None), dict(model(**feed))
    task = choose_task(qt.convert(model, feed), batch)
    assert (task.name, [other.output for other in task.others]) == ("embedding", ["pooler_output"])

    def loss(where):
        states = outputs["last_hidden_state"] + where[..., None]
        return task.distillation_loss(outputs | {"last_hidden_state": states}, outputs, batch)

    assert loss(1 - feed["attention_mask"]) == 0 < loss(feed["attention_mask"])
