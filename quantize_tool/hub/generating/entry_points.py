"""Capture a generating model's entry points, and check them against the model itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.entries import Entry, capture_entry
from quantize_tool.capture.signature import Feed
from quantize_tool.decoding.module_steps import ModuleSteps, cache_keyword
from quantize_tool.graph.entry_point import EntryPoint
from quantize_tool.graph.model import QuantizedModel, float_view
from quantize_tool.hub.generating import entries
from quantize_tool.hub.generating.graph_steps import GraphSteps
from quantize_tool.hub.generating.rehearsal import Rehearsal
from quantize_tool.runtime.steps import DECODER_FILE, ENCODER_FILE, MODEL_FILE, PAST
from quantize_tool.support.errors import InputError, first_line, is_out_of_memory
from quantize_tool.validation.checks import BATCH_SIZES, TOLERANCE

#: The layers of a cache that hold each token's key and value, and nothing else.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
#: The example's sizes differ, so that the tracer takes none for another.
_PAST_TOKENS, _NEW_TOKENS, _STATES_TO_CACHE = 3, 4, 5


@torch.no_grad()
def entry_points(model: Any, rehearsal: Rehearsal) -> dict[str, EntryPoint]:
    """By the name of their files. Raises InputError with the cause, if there can be none."""
    try:
        return _checked(model, rehearsal)
    except InputError:
        raise
    except Exception as error:  # A model refuses a cache in any way it likes.
        if is_out_of_memory(error):
            raise
        raise InputError(f"Its cached steps do not run ({first_line(error)}).") from error


def _checked(model: Any, rehearsal: Rehearsal) -> dict[str, EntryPoint]:
    caches, tokens = _first_caches(model, rehearsal), rehearsal.tokens[:, :_NEW_TOKENS]
    if model.config.is_encoder_decoder:
        given = rehearsal.sources
        states = entries.encoder(model, given)["last_hidden_state"]
        example = {"input_ids": tokens, entries.STATES: states}
        if "attention_mask" in given:
            example[entries.STATES_MASK] = given["attention_mask"]
        example[entries.STATES_TO_CACHE] = states[:, :_STATES_TO_CACHE]
        calls = {
            ENCODER_FILE: (entries.encoder, given),
            DECODER_FILE: (entries.step_after_encoder, example | entries.pasts_of(caches)),
        }
    else:
        mask = tokens.new_ones(len(tokens), _PAST_TOKENS + _NEW_TOKENS)
        example = {"input_ids": tokens, "attention_mask": mask}
        if entries.takes_positions(model):
            example["position_ids"] = mask.cumsum(1)[:, _PAST_TOKENS:] - 1
        calls = {MODEL_FILE: (entries.decoder_step, example | entries.pasts_of(caches))}
    found = {name: _captured(model, *call) for name, call in calls.items()}
    steps = GraphSteps(*(found[name][1] for name in reversed(found)))
    gap = rehearsal.gaps(steps, ModuleSteps(model).whole_pass).max()
    if not gap <= TOLERANCE:
        raise InputError(
            f"Its cached steps differ from a whole pass by {gap:.2g} of the scores' variation."
        )
    *first, last = (entry for entry, _ in found.values())
    probes = steps.feeds[0], steps.feeds[1], steps.feeds[-1]
    decoder = _with_probes(last, *probes)
    encoders = (_with_probes(e, e.example, *rehearsal.other_encoder_feeds()) for e in first)
    return dict(zip(found, [*encoders, decoder], strict=True))


def _first_caches(model: Any, rehearsal: Rehearsal) -> Mapping[str, Any]:
    """The caches that the model makes for a few tokens, by their part of an input's name."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    feed = rehearsal.sources | {name: rehearsal.tokens[:, :_PAST_TOKENS]}
    cache: Any = getattr(model(**feed, use_cache=True), cache_keyword(model), None)
    caches = {"": cache}
    if type(cache).__name__ == "EncoderDecoderCache":
        caches = {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
    for each in caches.values():
        layers = getattr(each, "layers", None) if type(each).__name__ == "DynamicCache" else None
        others = [layer for layer in layers or [each] if type(layer).__name__ not in _PLAIN_LAYERS]
        if others or not all(getattr(layer.keys, "ndim", 0) == 4 for layer in each.layers):
            kind = "a cache of another kind" if each is None or not others else None
            raise InputError(
                f"It keeps its state in {kind or type(others[0]).__name__}, and only a key and a "
                "value for each token and layer can be saved."
            )
    # A sliding layer has dropped tokens already if its window is tiny.
    if any(x.shape[2] < _PAST_TOKENS for x in entries.pasts_of(caches).values()):
        raise InputError(f"Its cache holds fewer than {_PAST_TOKENS} tokens.")
    return caches


def _captured(model: Any, entry: Entry, example: Feed) -> tuple[EntryPoint, QuantizedModel]:
    """The entry point, and the float model behind it."""
    example = {name: x.contiguous().clone() for name, x in example.items()}
    free = {name: [0, *_length_axes(name, x)] for name, x in example.items()}
    captured, state = capture_entry(model, entry, example, free)
    return EntryPoint.of(captured, state, example), float_view(captured, state)


def _length_axes(name: str, x: Tensor) -> list[int]:
    if name.startswith(PAST):
        return [2]
    return [] if name == "input_features" and x.ndim == 3 else [1]


def _with_probes(entry: EntryPoint, *feeds: Feed) -> EntryPoint:
    """The entry point, whose file is then validated on these feeds, each at another batch size."""
    axes = entry.captured.interface.batch_axes
    probes = map(with_rows, feeds, [axes] * len(feeds), (BATCH_SIZES[2], *BATCH_SIZES[:2]))
    interface = replace(entry.captured.interface, telling_feeds=tuple(probes))
    return replace(entry, captured=replace(entry.captured, interface=interface))
