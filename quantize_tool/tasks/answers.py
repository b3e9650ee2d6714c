"""The span that a model's logits choose, and SQuAD's comparison of two answers."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.groups import Origin
from quantize_tool.tasks.clues import padding_mask

#: As in BERT's own evaluation on SQuAD.
MOST_TOKENS = 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def _words(answer: str) -> list[str]:
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def exact_match(found: str, wanted: str) -> float:
    return float(_words(found) == _words(wanted))


def word_f1(found: str, wanted: str) -> float:
    ours, theirs = Counter(_words(found)), Counter(_words(wanted))
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def best_answer(logits: Tensor, spans: Tensor, origin: Origin) -> str:
    """The text with the highest sum of logits in any window; empty if giving none scores higher.

    Args:
        logits: [windows, tokens, (start, end)] of one question.
        spans: [windows, tokens, (start, end)] of each token's characters, or -1.
        origin: That of any of the windows.
    """
    starts, ends = logits.masked_fill(spans < 0, -torch.inf).unbind(2)
    following = F.pad(ends, (0, MOST_TOKENS - 1), value=-torch.inf).unfold(1, MOST_TOKENS, 1)
    sums = (starts[..., None] + following).nan_to_num(-torch.inf, neginf=-torch.inf)
    window, first, more = map(int, np.unravel_index(int(sums.argmax()), sums.shape))
    # Every window but the answer's own points to its first token, so the least sure one speaks.
    bar = logits[:, 0].sum(1).min() if origin.may_lack_answer else -torch.inf
    if not sums[window, first, more] > bar:
        return ""
    return origin.text[int(spans[window, first, 0]) : int(spans[window, first + more, 1])]


def origins_of_tokens(batch: FeedBatch, targets: Tensor | None) -> Sequence[Origin]:
    """For rows that came as tensors: a text in which each token's number is a word.

    The context starts after the first separator, which is the token that also ends the row.
    """
    tokens = batch.feed.get("input_ids", next(iter(batch.feed.values()))).cpu().numpy()
    mask, origins = padding_mask(batch), []
    for row, ids in enumerate(tokens):
        real = np.arange(len(ids)) if mask is None else np.flatnonzero(mask[row].cpu())
        context = real[ids[real] != ids[real[-1:]]]
        separators = np.setdiff1d(real, context)
        context = context[context > separators[0]] if len(separators) > 1 else context[1:]
        words = [f"{token:<7d} " for token in ids.tolist()]
        spans = np.full((len(ids), 2), -1, np.int32)
        spans[context] = len(words[0]) * (context[:, None] + np.arange(2))
        first, last = (0, 0) if targets is None else targets[row].tolist()
        answers = ("".join(words[first : last + 1]),) if last > 0 else ()
        origins.append(Origin(row, "".join(words), "", spans, answers))
    return origins
