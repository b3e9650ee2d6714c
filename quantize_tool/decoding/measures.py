"""Measures of generated text: chrF by sacrebleu, the word error rate by jiwer, and loops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantize_tool.decoding.writer import Answer
from quantize_tool.inputs.libraries import import_library
from quantize_tool.tasks.measures import Measure, percent, points

#: A loop says the same this many times in a row, and over this many tokens at least.
_REPEATS, _LOOP_TOKENS = 3, 16
#: Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")


@cache
def _chrf() -> Any:
    return import_library("sacrebleu", "chrF").CHRF()


def _chrf_of(statistics: Tensor) -> float:
    return float(_chrf()._compute_score_from_stats(statistics.sum(0).tolist()).score)


def _chrf_statistics(texts: Sequence[str], references: Sequence[str]) -> Tensor:
    """Each text's counts, from which sacrebleu scores any set of them."""
    return torch.tensor(_chrf()._extract_corpus_statistics(texts, [references])).double()


def _word_errors(texts: Sequence[str], references: Sequence[str]) -> Tensor:
    """Each text's (errors, words of the reference), without case and punctuation."""
    jiwer = import_library("jiwer", "The word error rate")
    tidied = jiwer.Compose(
        [
            jiwer.ToLowerCase(),
            jiwer.SubstituteRegexes({_UNSPACED.pattern: r" \1 ", r"[\s\-\u2013\u2014]+": " "}),
            jiwer.RemovePunctuation(),
        ]
    )
    rows = []
    for text, reference in zip(texts, references, strict=True):
        found, wanted = tidied(text).split(), tidied(reference).split()
        errors = len(found)
        if wanted:
            counts = jiwer.process_words(" ".join(wanted), " ".join(found))
            errors = counts.substitutions + counts.deletions + counts.insertions
        rows.append((errors, len(wanted)))
    return torch.tensor(rows).double()


@dataclass(frozen=True)
class TextMeasure:
    """One measure, with limits against references and against the float model's texts."""

    on_references: Measure
    against_float: Measure
    library: str
    statistics: Any


_CHRF = Measure("chrF", _chrf_of, points(2, 10), "")
_WORD_ERRORS = Measure("word error rate", percent, points(2, 12), lower_is_better=True, perfect=0)
#: By task. Two good answers may be worded differently, so the limits against float are wider.
TEXT_MEASURES = {
    "translation": TextMeasure(
        _CHRF,
        replace(_CHRF, name="chrF against float's text", limits=points(20, 40), is_coarse=True),
        "sacrebleu",
        _chrf_statistics,
    ),
    "transcription": TextMeasure(
        _WORD_ERRORS,
        replace(_WORD_ERRORS, name="word error rate against float's text", limits=points(6, 20)),
        "jiwer",
        _word_errors,
    ),
}
SOUND_ANSWERS = Measure(
    "answers that neither loop nor are empty", percent, points(3, 15), counts_cases=True
)
#: Small language models often loop by themselves, on prompts that chance decides.
SOUND_CONTINUATIONS = replace(SOUND_ANSWERS, limits=points(10, 30))


def loops(answer: Answer) -> bool:
    tokens = np.array(answer.tokens[len(answer.tokens) - answer.written :])
    for period in range(1, len(tokens) // _REPEATS + 1):
        changes = np.flatnonzero(np.r_[True, tokens[period:] != tokens[:-period], True])
        if np.diff(changes).max() - 1 + period >= max(_REPEATS * period, _LOOP_TOKENS):
            return True
    return False
