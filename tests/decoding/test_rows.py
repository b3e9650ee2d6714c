from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import quantize_tool as qt
from quantize_tool.assessment.generated_text import GeneratedText, Text
from quantize_tool.decoding.rows import examples_in
from quantize_tool.decoding.writer import Answer
from quantize_tool.inputs import Split
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.examples.loading import Examples
from quantize_tool.job.example_reading import _with_prefix
from quantize_tool.job.example_rows import RowMaker, _windows_of
from quantize_tool.report.verdict import judge
from quantize_tool.support.batches import SubsetRows
from quantize_tool.tasks.scoring import Score


def rows_of(writer, module, *examples):
    maker = RowMaker(writer, module, Split.TRAINING, "the data", qt.Listener())
    return maker.loaded(Examples(list(examples))).data


@pytest.mark.parametrize("opening", [3, 9])
@pytest.mark.parametrize("length", [1, 2, 5, 6, 9, 14])
def test_windows_predict_each_token_once(loading, length, opening):
    tokens, tokenizer = [opening, *range(10, 9 + length)], loading("GPT2LMHeadModel")[1].tokenizer
    first, *later = _windows_of(tokens, 5, tokenizer)
    context = 1 + (opening == tokenizer.bos_token_id)
    assert [*first, *(token for window in later for token in window[context:])] == tokens
    assert all(
        context < len(window) <= 5 and (window[0] == 3) == (opening == 3) for window in later
    )


def test_a_chat_without_a_reply_gets_that_of_the_float_model(loading):
    module, writer = loading("LlamaForCausalLM")
    question, reply = {"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}
    rows = rows_of(
        writer, module, Example((question,)), Example((question, reply)), Example("cat", "dog")
    )
    asked = writer.tokenizer("<s> user cat </s> <s> assistant")["input_ids"]
    assert [row.piece for row in rows.rows] == [asked] * 3
    assert rows.rows[0].tokens == writer.write(writer.float_engine(module), [asked])[0].tokens
    assert rows.rows[1].tokens == rows.rows[2].tokens == [*asked, 13, 1]


def test_part_of_an_example_is_not_held_against_its_whole_reference(loading):
    module, writer = loading("T5ForConditionalGeneration")
    rows = rows_of(writer, module, Example("cat", "dog"), Example("good film . " * 20, "bad"))
    assert [(e.reference, len(own)) for e, own in examples_in(rows)] == [("dog", 1), ("bad", 2)]
    some = SubsetRows(SubsetRows(rows, [2, 1, 0]), [0, 2])
    assert [(e.reference, len(own)) for e, own in examples_in(some)] == [("dog", 1)]
    assert [e.reference for e, _ in examples_in(SubsetRows(rows, [2]))] == [None]


def test_the_prefix_is_the_one_that_explains_the_references(loading):
    prefixes = {word: {"prefix": f"{word} "} for word in ("good", "user", "dog")}
    _, writer = loading("T5ForConditionalGeneration", task_specific_params=prefixes)

    def echo(input_ids, decoder_input_ids, **_):
        first = torch.nn.functional.one_hot(input_ids[:, :1], 20).float()
        return SimpleNamespace(logits=first.expand(-1, decoder_input_ids.shape[1], -1))

    def prefix(*example):
        return _with_prefix(writer, [Example(*example)], echo, qt.Listener()).prompt

    assert (prefix("cat", "user user"), prefix("cat", "dog")) == ("user ", "dog ")
    assert prefix("cat", "cat") == prefix("cat") == prefix("good cat", "dog") == ""


@pytest.mark.parametrize("bad", [Answer(""), Answer("a long right text", [7] * 20, 20)])
def test_loops_and_empty_answers_spoil_a_good_score(loading, bad):
    _, writer = loading("T5ForConditionalGeneration")
    examples = [(Example("cat", "a long right text " * (1 + 50 * (n > 9))), []) for n in range(40)]
    floats = [Text([Answer(example.reference)]) for example, _ in examples]

    def verdict(ours):
        score = GeneratedText(writer, examples, ours, floats).added_to(Score(None, (), 0, 1), "x")
        assert score.headline.measure.name == "chrF" and score.headline.drop < 2
        return judge(score, "unseen").verdict

    assert (verdict(floats), verdict([*[Text([bad])] * 10, *floats[10:]])) == ("close", "broken")


def test_past_the_deadline_only_the_first_batch_is_answered(loading):
    module, writer = loading("T5ForConditionalGeneration")
    maker = RowMaker(
        replace(writer, max_new_tokens=2), module, Split.TRAINING, "", qt.Listener(), 0
    )
    assert len(maker.loaded(Examples([Example("cat")] * 70)).data) == writer.batch_size
