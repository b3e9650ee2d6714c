"""Write a model's file into a private folder, and validate it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.capture import capture
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.conversion import build, on_cpu
from quantize_tool.graph.kept_ranges import kept_ranges
from quantize_tool.graph.model import QuantizedModel, check_feed
from quantize_tool.lowering.ranges import RANGE_ROWS, measure_ranges
from quantize_tool.lowering.translation import Translator
from quantize_tool.runtime.session import release_freed_memory
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.support.errors import InputError
from quantize_tool.support.files import scratch_folder
from quantize_tool.targets.registry import find_target
from quantize_tool.targets.target import Draft, Target
from quantize_tool.validation.checks import BATCH_SIZES, Validation


def write_draft(model: nn.Module, example_inputs: Any, target: Target, draft: Draft) -> Validation:
    """Write and validate a file in a private folder."""
    with _prepared(model, example_inputs, target, draft) as arguments:
        return target.export(*arguments)


def trial_size(
    model: QuantizedModel,
    example_inputs: Any,
    target: Target,
    translator: Translator,
    validates: bool,
) -> int:
    """The most bytes that the file will take once this model is fitted. No file is kept.

    Raises InputError, with the layer and the reason, if the target cannot hold the model.
    """
    with scratch_folder() as folder:
        draft = Draft(folder / f"trial{target.suffix}", translator=translator)
        with _prepared(model, example_inputs, target, draft) as arguments:
            return target.trial_size(*arguments, validates)


def export_float(
    model: QuantizedModel, feed: Feed, path: Path, translator: Translator | None = None
) -> None:
    """Write the float model through the same exporter, as the baseline for size and speed.

    A large one gets external data beside `path`, so give it a folder of its own.
    """
    find_target().write_to_measure(model, feed, Draft(path, translator=translator or Translator()))


def export_with_free_sizes(
    model: QuantizedModel, example_inputs: Any, target: Target, draft: Draft
) -> None:
    """Write an ONNX file to score by, for a target whose own file takes only one row."""
    with _prepared(model, example_inputs, target, draft) as arguments:
        target.write_to_measure(*arguments)


@contextmanager
def _prepared(
    model: nn.Module, example_inputs: Any, target: Target, draft: Draft
) -> Iterator[tuple[QuantizedModel, Feed, Draft]]:
    """The arguments as a target's methods take them."""
    with on_cpu(as_quantized(model, example_inputs)) as quantized:
        if target.needs_ranges and not kept_ranges(quantized):
            rows = example_feed(quantized, example_inputs, RANGE_ROWS)
            draft = replace(draft, ranges=measure_ranges(quantized, [rows]))
        yield quantized, example_feed(quantized, example_inputs), draft
    release_freed_memory()


def example_feed(
    model: QuantizedModel, example_inputs: Any, most_rows: int = max(BATCH_SIZES)
) -> Feed:
    captured = model.quantization.capture
    feed = captured.interface.signature.feed(example_inputs)
    check_feed(model, feed)
    feed = with_rows(
        feed, captured.interface.batch_axes, min(captured.interface.rows_in(feed), most_rows)
    )
    return {
        spec.name: feed[spec.name].detach().to("cpu", getattr(torch, spec.dtype))
        for spec in captured.interface.inputs
    }


def as_quantized(model: nn.Module, example_inputs: Any) -> QuantizedModel:
    if isinstance(model, QuantizedModel):
        return model
    captured, state = capture(model, example_inputs, trainable=False)
    own = captured.own_quantizers
    plan = {
        n: LayerConfig(own[s.parameter].scheme)
        for n, s in captured.sites.items()
        if s.parameter in own
    }
    is_own_layer = (
        type(module).__module__.startswith("quantize_tool.nn") for module in model.modules()
    )
    if not plan and not any(is_own_layer):
        raise InputError("The model is not quantized. Call quantize_tool.convert on it first.")
    return build(captured, state, plan, captured.interface.signature.feed(example_inputs))
