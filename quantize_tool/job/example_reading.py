"""Read the texts, chats or recordings of a model that generates."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from quantize_tool import inputs
from quantize_tool.decoding.measures import TEXT_MEASURES
from quantize_tool.decoding.translating import Translating
from quantize_tool.decoding.writer import Writer, padded
from quantize_tool.decoding.writers import writer_of
from quantize_tool.inputs import Split
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.models.generating import what_it_writes
from quantize_tool.job.example_rows import RowMaker, evenly_spaced
from quantize_tool.job.sources import Sources
from quantize_tool.run.run import Run
from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option

_ROWS_FOR_PREFIX = 16
#: Of a time limit, for the float model's answers.
_ANSWERING_SHARE = 0.15


def read_example_rows(
    sources: Sources, loaded: inputs.LoadedModel, options: inputs.DataOptions, run: Run
) -> tuple[Writer[Any] | None, dict[Split, inputs.LoadedData]]:
    """The writer and the splits that it can decode. The others are left to the usual readers."""
    listener = run.listener
    writer, writes = writer_of(loaded), what_it_writes(loaded.module)
    has_own_labels = sources.has_own_labels or sources.label_column not in (None, "none")
    if not writer or not writes or sources.task not in (None, writer.task) or has_own_labels:
        return None, {}
    from quantize_tool.inputs.examples.loading import load_examples  # It loads pyarrow.

    found = {
        split: examples
        for split, spec in sources.data.items()
        for asked in [replace(options, split=split)]
        if (examples := load_examples(spec, writes, asked, str(split), listener.note))
    }
    if not found:
        return None, {}
    if measure := TEXT_MEASURES.get(writer.task):
        import_library(measure.library, f"The score of a {writer.task}")  # Not after the fit.
    writer = replace(writer, prompt=options.prompt, max_length=sources.max_length)
    if isinstance(writer, Translating):
        writer.check_languages()
    if isinstance(writer, Translating) and sources.prompt is None:
        writer = _with_prefix(writer, next(iter(found.values())).examples, loaded.module, listener)
    seconds = _ANSWERING_SHARE * (run.deadline - time.monotonic()) / len(found)
    return writer, {
        split: RowMaker(
            writer,
            loaded.module,
            split,
            sources.data_name(split),
            listener,
            time.monotonic() + seconds,
        ).loaded(examples)
        for split, examples in found.items()
    }


@torch.no_grad()
def _with_prefix(
    writer: Translating, examples: Sequence[Example], module: Any, listener: Listener
) -> Translating:
    """The writer, with the prefix under which the float model best predicts the references."""
    some = [examples[number] for number in evenly_spaced(len(examples), _ROWS_FOR_PREFIX)]
    has_own = all(str(each.source).startswith(tuple(writer.prefixes)) for each in some)
    if not writer.prefixes or has_own:
        return writer
    known = [(each, each.reference and writer.reference_tokens(each.reference)) for each in some]
    pairs = [(each, tokens) for each, tokens in known if tokens]
    if not pairs:
        choices = elide((f"'{prefix}'" for prefix in writer.prefixes), 6)
        listener.note(
            f"The texts go in as they are. The model's config names the prefixes {choices}; "
            f"{Option('prompt')} puts one before each text."
        )
        return writer

    def loss(choice: Translating) -> float:
        batch = choice.batch([choice.pieces(e)[0] for e, _ in pairs], [t for _, t in pairs])
        wanted = padded([tokens[1:] for _, tokens in pairs], IGNORED_LABEL)[0]
        return float(F.cross_entropy(module(**batch.kwargs).logits.movedim(2, 1), wanted))

    best = min((replace(writer, prompt=prefix) for prefix in ("", *writer.prefixes)), key=loss)
    if best.prompt:
        listener.note(
            f"Each text gets the prefix '{best.prompt}', with which the float model comes nearest "
            f"to the references. {Option('prompt')} sets another."
        )
    return best
