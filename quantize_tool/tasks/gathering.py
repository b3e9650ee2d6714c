"""Run the float model on a sample, and gather the clues to each of its outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.nodes import op_name
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.task import Outputs, RowLayout
from quantize_tool.tasks.untrained import untrained_outputs

#: Outputs that are the main one wherever they stand, the best first.
MAIN_NAMES = ("sentence_embedding", "logits", "out")
#: A larger sample tells no more, and a language model's output for it is huge.
_MOST_ROWS = 64
_MOST_VALUES = 1 << 25
#: Steps that only move values.
_MOVES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_MOVES |= {"permute", "transpose", "contiguous"}


def gather_clues(
    model: QuantizedModel,
    sample: FeedBatch,
    run: Callable[[Feed], Outputs],
    more_labels: Tensor | None,
    pooling: nn.Module | None,
) -> list[tuple[Clues, RowLayout]]:
    """The clues of each floating-point output, the main one first."""
    captured = model.quantization.capture
    axes, mode = captured.interface.batch_axes, captured.evaluation
    two, three = (run(with_rows(sample.feed, axes, rows)) for rows in (2, 3))
    affordable = 2 * _MOST_VALUES // max(1, sum(output.numel() for output in two.values()))
    rows = min(len(sample), _MOST_ROWS, max(2, affordable))
    feed = with_rows(sample.feed, axes, rows)
    batch = FeedBatch(feed, None, sample.rows[:rows], rows, sample.origins[:rows])
    outputs = {name: y for name, y in run(batch.feed).items() if y.is_floating_point()}
    batch = replace(batch, feed={name: x.cpu() for name, x in batch.feed.items()})
    device = next(iter(sample.feed.values())).device
    results: Any = mode.trace.module.graph.output_node().args[0]
    nodes = dict(zip(mode.output_names, results, strict=True))
    tables = frozenset(s.shape[0] for s in captured.sites.values() if s.kind == "embedding")
    untrained = untrained_outputs(model, {n: nodes[n] for n in outputs if n in nodes})

    def clues_of(name: str, is_main: bool) -> tuple[Clues, RowLayout]:
        layout = RowLayout(_batch_axis(two[name], three[name]), next(iter(axes.values())) == 1)

        def rerun(inputs: Feed) -> Tensor:
            feed = {n: x.movedim(0, axes.get(n, 0)).to(device) for n, x in inputs.items()}
            return layout.rows_first(run(feed)[name], rows).float().cpu()

        labels = all_labels = None
        if is_main and sample.labels is not None:
            labels = layout.rows_first(sample.labels, len(sample)).cpu()
            all_labels = labels if more_labels is None else more_labels
        clues = Clues(
            name,
            layout.rows_first(outputs[name], rows).float().cpu(),
            batch,
            {n: x.movedim(axes.get(n, 0), 0) for n, x in batch.feed.items()},
            None if labels is None else labels[:rows],
            all_labels,
            _last_step(nodes.get(name)),
            tables,
            rerun,
            pooling if is_main else None,
            name in untrained,
            tuple(outputs),
        )
        return clues, layout

    def rank(name: str) -> tuple[bool, bool, int]:
        is_batched = _batch_axis(two[name], three[name]) is not None
        # A text encoder's pooler is seldom used, while a vision model's is what people use.
        has_text = any(not x.is_floating_point() for x in batch.feed.values())
        names = *MAIN_NAMES, *([] if has_text else ["pooler_output"]), name
        # A new head may be there to be trained on the labels.
        is_wanted = name in MAIN_NAMES or (sample.labels is not None and name != "pooler_output")
        return not is_batched, name in untrained and not is_wanted, names.index(name)

    return [clues_of(name, not n) for n, name in enumerate(sorted(outputs, key=rank))]


def _batch_axis(two_rows: Tensor, three_rows: Tensor) -> int | None:
    sizes = enumerate(zip(two_rows.shape, three_rows.shape, strict=False))
    return next((axis for axis, (two, three) in sizes if two and 3 * two == 2 * three), None)


def _last_step(node: fx.Node | None) -> str:
    while node is not None and op_name(node) in _MOVES:
        node = node.all_input_nodes[0]
    return op_name(node)
