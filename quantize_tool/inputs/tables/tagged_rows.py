"""Texts or lists of words as the rows of a tagger."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantize_tool.inputs.datasets.source import FITTED_TOKENS, DataOptions, LoadedData
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.tokenizing import cleaned
from quantize_tool.inputs.tables.windows import TokenizedText, Windowing, in_windows
from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.support.groups import Origin

_SENTENCE_ENDS = ".!?\u3002"
#: A space, or a character of a script that puts none between its words.
_WORD_START = re.compile(r"[\s\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff]")


@dataclass(frozen=True)
class Sentence:
    #: What messages call its row.
    place: str
    #: A plain text's words are those that the tokenizer finds.
    words: str | Sequence[str]
    #: The class of each word.
    tags: Sequence[int] | None = None


def tagged_rows(
    sentences: Sequence[Sentence], options: DataOptions, source: str, notify: Notify
) -> LoadedData:
    texts = [_tokenized(number, each, options) for number, each in enumerate(sentences)]
    lost = [
        each.place
        for each, text in zip(sentences, texts, strict=True)
        if not isinstance(each.words, str)
        for _ in range(len(each.words) - len(np.unique(text.words[text.body])))
    ]
    if lost:
        notify(
            f"{lost[0]} has a word for which the tokenizer gives no token. Left out {len(lost)} "
            "such word(s)."
        )
    windowing = Windowing(_pieces, np.take, FITTED_TOKENS, ("text(s)", "pieces"))
    return replace(
        in_windows(texts, windowing, options, source, notify), class_names=options.class_names
    )


def _tokenized(number: int, sentence: Sentence, options: DataOptions) -> TokenizedText:
    """The text, in which each token has the span of its word, and a word's first has its tag."""
    is_plain = isinstance(sentence.words, str)
    given = [cleaned(x) for x in ([str(sentence.words)] if is_plain else sentence.words)]
    text = TokenizedText.of(Origin(number, " ".join(given)), sentence.place, options)
    starts, ends = text.spans[text.body].T
    if is_plain:
        # Some tokenizers take all that lies between two spaces, or a whole text, for one word.
        is_new = np.diff(text.words[text.body], prepend=-1) != 0
        is_new[1:] |= starts[1:] > ends[:-1]
        is_new |= [bool(_WORD_START.match(text.origin.text, start)) for start in starts]
        text.words[text.body] = is_new.cumsum() - 1
    else:
        # A token may start at the space before its word, or be that space alone.
        word_ends = np.cumsum([len(word) + 1 for word in given]) - 1
        found = np.searchsorted(word_ends, np.maximum(ends - 1, starts), side="right")
        text.words[text.body] = found.clip(max=len(given) - 1)
    words = text.words[text.body]
    firsts = np.flatnonzero(np.diff(words, prepend=-1))
    spans = np.stack([starts[firsts], np.maximum.reduceat(ends, firsts)], 1)
    text.spans[text.body] = spans.repeat(np.diff(firsts, append=len(words)), 0)
    if sentence.tags is None:
        return text
    marks = np.full(len(text.words), IGNORED_LABEL, np.int32)
    marks[text.body.start + firsts] = np.take(sentence.tags, words[firsts])
    return replace(text, marks=marks)


def _pieces(text: TokenizedText, room: int) -> Iterator[range]:
    """Cut late in each piece: between words, outside the labelled entities, after a sentence."""
    start, stop = text.body.start, text.body.stop

    def merit(at: int) -> tuple[bool, bool, bool, int]:
        last = text.spans[at - 1, 1]
        is_between_words = bool(text.words[at] != text.words[at - 1])
        return is_between_words, is_untagged[at], text.origin.text[last - 1] in _SENTENCE_ENDS, at

    is_untagged = _is_untagged(text) if stop - start > room else []
    while stop - start > room:
        cut = max(range(start + room // 2 + 1, start + room + 1), key=merit)
        yield range(start, cut)
        start = cut
    yield range(start, stop)


def _is_untagged(text: TokenizedText) -> list[bool]:
    """For each token, whether it has the text's commonest tag, which is that for no entity."""
    if text.marks is None:
        return [True] * len(text.words)
    usual = np.bincount(text.marks[text.marks >= 0], minlength=1).argmax()
    return list(text.marks == usual)
