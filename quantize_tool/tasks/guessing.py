"""Choose the task of each output, from a sample of the float model's work."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from quantize_tool import tasks
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.running import Runner
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.detection import Detection
from quantize_tool.tasks.detection_decoding import Decoder, Decoding
from quantize_tool.tasks.embedding import Embedding
from quantize_tool.tasks.foreground import find_foreground
from quantize_tool.tasks.gathering import MAIN_NAMES, gather_clues
from quantize_tool.tasks.labels import bad_shape
from quantize_tool.tasks.task import Outputs, Task

_PROBLEM_TYPES = {"multi_label_classification": "multilabel", "regression": "regression"}
#: The weight of the token states, where a sentence encoder's own pooling makes the main output.
_BEFORE_POOLING = 0.01


@dataclass(frozen=True)
class Hints:
    """What is known of the task before any output is seen."""

    #: The user's choice. An error says why, if it does not fit.
    chosen: str | None = None
    #: What the model's config or the form of the data says. It is dropped if it does not fit.
    stated: str | None = None
    pooling: nn.Module | None = None
    #: More of the data's labels than the sample has, with the rows first.
    all_labels: Tensor | None = None
    #: True if the user's own loss or metric reads the labels, so that they may have any form.
    has_own_labels: bool = False
    #: Turns the outputs into boxes, and so makes the model a detector.
    decoder: Decoder | None = None


def task_types() -> dict[str, type[Task]]:
    """Every task that a file of this package defines, by name."""
    found = {}
    for file in pkgutil.iter_modules(tasks.__path__):
        for value in vars(importlib.import_module(f"{tasks.__name__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Task) and "name" in vars(value):
                found[value.name] = value
    return found


def task_type(name: str) -> type[Task]:
    types = task_types()
    if name not in types:
        raise InputError(f"Unknown {Option('task', name)}. Use {', '.join(sorted(types))}.")
    return types[name]


def stated_task(model: nn.Module | None) -> str | None:
    """The task that a Hugging Face config names, which its outputs cannot show."""
    return _PROBLEM_TYPES.get(getattr(getattr(model, "config", None), "problem_type", ""))


@torch.no_grad()
def choose_task(
    model: QuantizedModel,
    sample: FeedBatch,
    hints: Hints | None = None,
    run: Callable[[Feed], Outputs] | None = None,
) -> Task:
    """The main output's task, which holds the other outputs' tasks.

    Args:
        model: The float model's graphs, in eval mode.
        sample: A batch of real rows if there are any, with labels if there are any.
        hints: What is known beforehand.
        run: Gives the outputs for a feed, in place of `model`.
    """
    hints = hints or Hints()
    run = run or (lambda feed: Runner(model)(feed).outputs)
    if hints.decoder is not None:
        raw = choose_task(model, replace(sample, labels=None), Hints(), run)
        decoding = Decoding(hints.decoder, model.quantization.capture.evaluation)
        return Detection.decoded(raw, decoding, run(sample.feed), sample, hints.has_own_labels)
    everything = gather_clues(model, sample, run, hints.all_labels, hints.pooling)
    if not everything:
        raise InputError(
            "The model has no floating-point output to train on. Return its scores too, or use "
            f"{Option('plain_rounding', True)}."
        )
    if sample.labels is None and everything[0][0].name not in MAIN_NAMES:
        # A detector's scores say what it found, although its boxes may come first.
        everything.sort(key=lambda found: found[0].is_untrained or not find_foreground(found[0]))
    (clues, layout), *rest = everything
    try:
        main = _main_task(clues, hints)
    except InputError:
        if not hints.has_own_labels or clues.labels is None:
            raise
        blind = replace(clues, labels=None, all_labels=None)
        main = replace(_main_task(blind, hints), reads_labels=False)
    rest = [found for found in rest if found[0].name not in main.further_outputs]
    others = tuple(
        replace(
            _likeliest(other),
            layout=place,
            follows_tokens=other.follows_tokens,
            weight=1.0 if hints.pooling is None else _BEFORE_POOLING,
            why_idle=_why_idle(other, main),
        )
        for other, place in rest
    )
    marking = [clues] * main.may_mark_positions
    marking += [other for other, _ in rest if not _why_idle(other, main)]
    foregrounds = map(find_foreground, marking)
    return replace(
        main,
        layout=layout,
        follows_tokens=clues.follows_tokens,
        others=others,
        foregrounds=tuple(filter(None, foregrounds)),
    )


def _why_idle(other: Clues, main: Task) -> str:
    if other.is_untrained:
        return "it was never trained"
    # BERT's pooler ends in a tanh, and serves a classifier. CLIP's is the embedding itself.
    is_berts = other.name == "pooler_output" and other.last_step == "tanh"
    return "the embedding does not use it" if is_berts and isinstance(main, Embedding) else ""


def _main_task(clues: Clues, hints: Hints) -> Task:
    if hints.chosen is not None:
        kind = task_type(hints.chosen)
        try:
            return _checked(kind.for_output(clues), clues)
        except InputError as error:
            raise InputError(
                f"{Option('task', hints.chosen)} does not fit. {error} Correct {Option('task')}, "
                "or leave it out."
            ) from error
    if hints.stated is not None:
        try:
            return _checked(task_type(hints.stated).for_output(clues), clues)
        except InputError:
            pass  # The labels decide; if nothing fits them, that is reported below.
    try:
        return _checked(_likeliest(clues), clues) if hints.has_own_labels else _likeliest(clues)
    except InputError:
        if hints.stated is None:
            raise
        return task_type(hints.stated).for_output(clues)


def _checked(task: Task, clues: Clues) -> Task:
    if clues.labels is not None and task.reads_labels:
        task.targets(clues.labels, clues.batch.rows)
    return task


def _likeliest(clues: Clues) -> Task:
    likelihoods = {kind: kind.likelihood(clues) for kind in task_types().values()}
    kind = max(likelihoods, key=likelihoods.__getitem__)
    if not likelihoods[kind]:
        wanted = "class numbers or targets shaped like the output"
        raise bad_shape(clues.label_shape, clues.row_shape, wanted)
    is_certain = clues.labels is not None or likelihoods[kind] >= 1
    return replace(kind.for_output(clues), is_certain=is_certain)
