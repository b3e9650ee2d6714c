"""The likeliest token at each step, under the rules of the model's generation config."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from quantize_tool.inputs.libraries import import_library
from quantize_tool.runtime.steps import Steps

#: A step gives logits for each of its tokens, which for a long prompt would take gigabytes.
_CHUNK = 32


def end_tokens(config: Any) -> list[int]:
    ends = config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def continued(
    steps: Steps, prompts: Sequence[Sequence[int]], config: Any, most: int, given: int = 0
) -> list[list[int]]:
    """Up to `most` new tokens for each prompt, with the one that ends it.

    `steps` has been started, and has had the first `given` tokens of each prompt.
    """
    length, ends = max(map(len, prompts)), end_tokens(config)
    tokens = np.array([[*[row[0]] * (length - len(row)), *row] for row in prompts], np.int64)
    mask = np.array([np.arange(length) >= length - len(row) for row in prompts], np.int64)
    rules, is_open = list(_rules(config, length)), np.ones(len(prompts), bool)
    while length - given > _CHUNK:
        part = slice(given, given := given + _CHUNK)
        steps.step(tokens[:, part], mask[:, part])
    new, counts = (tokens[:, given:], mask[:, given:]), np.zeros(len(prompts), np.int64)
    while is_open.any() and tokens.shape[1] < length + most:
        scores = torch.from_numpy(steps.step(*new)[:, -1].copy())
        for rule in rules:
            scores = rule(torch.from_numpy(tokens), scores)
        chosen = scores.argmax(1, keepdim=True).numpy()
        tokens, new = np.concatenate([tokens, chosen], 1), (chosen, np.ones_like(chosen))
        counts += is_open
        is_open &= ~np.isin(chosen[:, 0], ends)
    return [row[length : length + n].tolist() for row, n in zip(tokens, counts, strict=True)]


def _rules(config: Any, prompt_length: int) -> Iterator[Any]:
    library, ends = import_library("transformers"), end_tokens(config)
    if config.repetition_penalty not in (None, 1):
        yield library.RepetitionPenaltyLogitsProcessor(config.repetition_penalty)
    if config.no_repeat_ngram_size:
        yield library.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size)
    if config.bad_words_ids:
        yield library.NoBadWordsLogitsProcessor(config.bad_words_ids, ends or None)
    if config.min_length and ends:
        yield library.MinLengthLogitsProcessor(config.min_length, ends)
    if config.forced_bos_token_id is not None:
        yield library.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id)
    if config.suppress_tokens:
        yield library.SuppressTokensLogitsProcessor(config.suppress_tokens)
    if config.begin_suppress_tokens:
        yield library.SuppressTokensAtBeginLogitsProcessor(
            config.begin_suppress_tokens, prompt_length
        )
