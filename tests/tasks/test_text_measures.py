"""The measures of ranking, tagging and question answering, against their libraries."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import ndcg_score
from torchmetrics.functional.text import squad

from quantize_tool.report.verdict import judge
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.support.groups import Origin
from quantize_tool.tasks import ranking_measures
from quantize_tool.tasks.answers import best_answer, exact_match, word_f1
from quantize_tool.tasks.entities import TagScheme
from quantize_tool.tasks.question_answering import QuestionAnswering
from quantize_tool.tasks.ranking import Ranking
from quantize_tool.tasks.scoring import score
from quantize_tool.tasks.tagging import Tagging
from tests.task_samples import task_for, values_of
from tests.text_models import TAGS

RANKING = Ranking(output="logits", scores_parts=True)
READING = QuestionAnswering(output="start_logits")
TAGGING = Tagging(output="logits", classes=5, has_positions=True, class_names=TAGS)


def scored(task, student, teacher, origins, labels=None, mask=None, batch_size=7):
    """The score of made-up outputs, in batches that cut the groups."""
    mask = torch.ones(len(origins), 4) if mask is None else mask
    batches = [
        FeedBatch(
            {"attention_mask": mask[rows]},
            None if labels is None else labels[rows],
            rows.tolist(),
            origins=[origins[row] for row in rows],
        )
        for rows in torch.arange(len(origins)).split(batch_size)
    ]
    return score(task, batches, *(lambda b, y=y: {"logits": y[b.rows]} for y in (student, teacher)))


def queries(count, passages):
    return [Origin(row // passages, "") for row in range(count * passages)]


@pytest.mark.parametrize("passages", [2, 7, 40])
def test_ndcg_and_rank_correlation_are_those_of_the_libraries_with_ties_too(passages):
    torch.manual_seed(passages)
    for scores in (torch.randn(passages).double(), torch.arange(passages).double() % 3):
        relevance, other = torch.randperm(passages).double() % 4, torch.randn(passages).double()
        expected = ndcg_score(relevance[None], scores[None], k=10)
        assert ranking_measures.ndcg(scores, relevance) == pytest.approx(expected)
        expected = spearmanr(scores, other).statistic
        assert ranking_measures.rank_correlation(scores, other) == pytest.approx(expected)


def test_queries_are_scored_whole_and_those_that_cannot_be_ranked_are_left_out():
    origins = [Origin(group, "") for group in (0, 0, 0, 1, 2, 2, 3, 3)]
    teacher = torch.tensor([3.0, 2, 1, 9, 1, 2, 5, 4])[:, None]
    student = torch.tensor([2.0, 1, 3, 9, 1, 2, 5, 4])[:, None]
    labels = torch.tensor([0.0, 1, 0, 1, 0, 1, 0, 0])
    whole = scored(RANKING, student, teacher, origins, labels, batch_size=2)
    found = values_of(whole)
    assert whole.remark.startswith("1 of the 4 queries have one passage")
    assert found["MRR"] == pytest.approx(100 * (1 / 3 + 1) / 2)
    assert found["top passage kept"] == pytest.approx(100 * 2 / 3)
    assert found["rank correlation"] == pytest.approx(100 * (-0.5 + 1 + 1) / 3)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_equal_scores_gain_nothing_from_a_file_that_has_the_best_passage_first(value):
    teacher, labels = -torch.arange(400.0)[:, None], (torch.arange(400) % 10 == 0).float()
    found = scored(RANKING, torch.full((400, 1), value), teacher, queries(40, 10), labels)
    assert values_of(found)["MRR"] == values_of(found)["top passage kept"] == pytest.approx(10)
    assert judge(found, "unseen").verdict == "broken"


@pytest.mark.parametrize(
    ("count", "passages", "verdict"),
    [(20, 5, "close"), (2, 50, "unmeasured"), (100, 1, "unmeasured")],
)
def test_it_takes_enough_queries_and_not_only_enough_rows(count, passages, verdict):
    scores = torch.randn(100, 1)
    found = scored(RANKING, scores, scores, queries(count, passages))
    assert judge(found, "unseen").verdict == verdict


def test_a_loss_on_the_longest_queries_is_named():
    teacher, mask = torch.arange(800.0)[:, None], torch.ones(800, 9)
    mask[40:, 4:] = 0
    student = torch.cat([-teacher[:40], teacher[40:]])
    found = judge(scored(RANKING, student, teacher, queries(200, 4), mask=mask), "unseen")
    assert found.verdict == "broken" and "the 10 longest queries" in found.reading.measure.name


def test_a_change_of_order_is_further_than_a_shift_of_the_whole_query():
    batch = FeedBatch({"x": torch.zeros(4)}, None, origins=queries(2, 2))
    scores = torch.tensor([0.0, 1, 5, 6])

    def distance(*change):
        return RANKING.distance(scores + torch.tensor(change), scores, batch, 1)

    assert distance(0, 0, 0, 0) == 0 < 4 * distance(1, 1, -1, -1) < distance(1, -1, 1, -1)


@pytest.mark.parametrize("form", ["{prefix}-{kind}", "{kind}-{prefix}"])
@pytest.mark.parametrize("prefixes", ["BI", "I", "BIES"])
def test_entities_are_seqevals_for_any_sequence_of_tags(prefixes, form):
    names = ["O", *(form.format(prefix=p, kind=kind) for kind in ("PER", "A-B") for p in prefixes)]
    scheme, tags = TagScheme(names, None), random.Random(0).choices(range(len(names)), k=2000)
    found = {(scheme.kinds[kind], *words) for kind, *words in scheme.entities(tags)}
    assert found == set(get_entities([names[tag] for tag in tags], form.startswith("{kind")))


@pytest.mark.filterwarnings("ignore:M.* seems not to be NE tag")
@pytest.mark.parametrize(
    "tags",
    ["B I I O B B I O I", "B M M E S B E", "O B-LOC M-LOC M-LOC E-LOC S-LOC B-PER E-PER"],
)
def test_prefixes_without_a_class_and_middle_tags_mark_seqevals_entities(tags):
    names = sorted(set(tags.split()))
    found = TagScheme(names, None).entities(list(map(names.index, tags.split())))
    assert {entity[1:] for entity in found} == {entity[1:] for entity in get_entities(tags.split())}


def test_bare_names_are_runs_beside_an_o_and_else_single_words():
    assert len(TagScheme(["O", "PER"], None).entities([1, 1, 0, 1])) == 2
    assert len(TagScheme(["VERB", "NOUN"], None).entities([1, 1, 0, 1])) == 4
    assert len(TagScheme(["0", ","], 0).entities([1, 1, 0, 1])) == 3


def test_a_lost_class_of_entity_decides_the_verdict_and_later_tokens_do_not():
    spans = np.array([[-1, -1], [0, 4], [0, 4], [5, 7]], np.int32)
    origins = [Origin(row, "", spans=spans) for row in range(300)]
    tags = torch.tensor([[0, 3, 4, 0]] * 290 + [[0, 1, 2, 0]] * 10)

    def verdict(changed):
        sides = (5.0 * torch.eye(5)[x] for x in (changed, tags))
        return judge(scored(replace(TAGGING, scores_parts=True), *sides, origins), "unseen")

    assert verdict(tags.index_fill(1, torch.tensor([0, 2]), 1)).verdict == "close"
    found = verdict(tags.where(tags != 1, 0))
    assert (found.verdict, found.reading.measure.name) == (
        "broken",
        "agreement on entity class PER",
    )


def test_answers_are_compared_as_squad_does():
    texts = ["The Cat!", "cat", "a cat, a cat", "", "the", "theatre an-other", "1,000 É", "1000 é"]
    for found in texts:
        for wanted in texts:
            answers = {"answers": {"text": [wanted]}, "id": "0"}
            expected = squad({"prediction_text": found, "id": "0"}, answers)
            assert 100 * word_f1(found, wanted) == pytest.approx(float(expected["f1"]))
            assert 100 * exact_match(found, wanted) == float(expected["exact_match"])


def test_an_answer_lies_in_the_context_and_is_empty_only_where_the_data_allows_it():
    spans = torch.tensor([[[-1, -1], [-1, -1], [0, 2], [3, 5], [6, 8]]])
    logits = torch.tensor([[[5.0, 5], [9, 9], [0, 4], [3, 0], [0, 2]]])
    assert best_answer(logits, spans, Origin(0, "ba be bi")) == "be bi"
    assert best_answer(logits, spans, Origin(0, "ba be bi", may_lack_answer=True)) == ""


def test_a_reader_can_be_scored_on_token_ids_and_places():
    ids = torch.tensor([[2, 20, 3, 21, 22, 23, 3, 0]] * 2)
    batch = FeedBatch(
        {"input_ids": ids, "attention_mask": ids != 0}, torch.tensor([[3, 4], [4, 5]])
    )
    outputs = {"start_logits": torch.eye(8)[[3, 3]], "end_logits": torch.eye(8)[[4, 4]]}
    found = values_of(score(READING, [batch], lambda _: outputs, lambda _: outputs))
    assert (found["answer F1"], found["exact match"]) == (75, 50)


@pytest.mark.parametrize(
    ("chosen", "outputs", "labels", "cause"),
    [
        ("ranking", torch.ones(8, 3), None, "one score or two logits"),
        ("ranking", torch.ones(8, 1), torch.ones(8), "which belong to one query"),
        ("tagging", torch.ones(8, 3), None, r"\[rows, tokens, tags\]"),
        ("question-answering", torch.ones(8, 3), None, "start_logits and end_logits"),
    ],
)
def test_a_model_or_rows_of_another_kind_are_refused(chosen, outputs, labels, cause):
    with pytest.raises(InputError, match=cause):
        task_for(outputs, labels, chosen=chosen)
