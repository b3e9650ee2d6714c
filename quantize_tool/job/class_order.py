"""Check the numbers given to named classes against the float model's own predictions."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.running import Runner
from quantize_tool.inputs.datasets.labels import LabelledRows
from quantize_tool.inputs.messages import elide
from quantize_tool.support.batches import FeedBatch, SubsetRows
from quantize_tool.support.options import Option
from quantize_tool.tasks.classes import Classes

_ROWS, _MOST_ROWS_OF_A_CLASS, _FEWEST_ROWS_OF_A_CLASS = 512, 64, 8
_MOST_NAMES_TO_LIST = 40


@torch.no_grad()
def misplaced_classes(task: Classes, feeder: Feeder) -> dict[int, int]:
    """For labels that clearly belong to another output, that output. Empty if the order holds."""
    pairs, runner = [], Runner(feeder.model)
    for batch in _of_each_class(feeder):
        if batch.labels is None or batch.labels.numel() != len(batch):
            return {}
        labels = batch.labels.flatten().long()
        chosen = task.logits(task.values(runner(batch.feed).outputs, batch)).argmax(-1)
        pairs.append(torch.stack([labels, chosen])[:, labels >= 0])
    seen, places = torch.cat(pairs, 1).unique(return_inverse=True)
    if len(seen) < 2:
        return {}
    counts = torch.zeros(len(seen), len(seen)).index_put_(tuple(places), torch.ones(()), True)
    return {int(seen[label]): int(seen[output]) for label, output in _moves(counts).items()}


def _of_each_class(feeder: Feeder) -> Iterable[FeedBatch]:
    """As many rows of a rare class as of a common one, where the labels are at hand."""
    if not isinstance(data := feeder.data, LabelledRows) or data.labels.ndim != 1:
        return feeder.draw(_ROWS, 0)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(data), generator=generator)
    classes = data.labels.unique()
    each = min(max(_ROWS // len(classes), _FEWEST_ROWS_OF_A_CLASS), _MOST_ROWS_OF_A_CLASS)
    classes = classes[torch.randperm(len(classes), generator=generator)][: 2 * _ROWS // each]
    rows = torch.cat([order[data.labels[order] == label][:each] for label in classes])
    return feeder.with_data(SubsetRows(data, rows.tolist()))


def _moves(counts: Tensor) -> dict[int, int]:
    """The output of each misplaced label, from `counts` of each label (row) and output (column).

    A label belongs to the output that it calls up more than any other label does. A model that
    merely favours a common class therefore moves nothing.
    """
    sizes = counts.sum(1)
    rates = counts / sizes[:, None].clamp(min=1)
    (first, second), (owners, rivals) = rates.topk(2, dim=0)
    leads = torch.zeros_like(rates).scatter_(0, owners[None], (first - second)[None])
    moves, clear, strong = {}, [], 0
    for label in sizes.nonzero().flatten().tolist():
        lead, output = float(leads[label].max()), int(leads[label].argmax())
        if lead < 0.25 or output == label:
            continue
        moves[label], strong = output, strong + (lead >= 0.5)
        rate, rows = float(first[output] + second[output]) / 2, float(sizes[label])
        rival_rows = float(sizes[rivals[output]]) if second[output] else float(sizes.sum()) - rows
        error = math.sqrt(rate * (1 - rate) * (1 / rows + 1 / (rival_rows or rows)))
        # Any class's first row would fit some order, so it does not count.
        won, lost = float(counts[label, output]) - 1, float(counts[label, label])
        clear += [(won, lost)] * (lead > 2.4 * error)
    totals = [*clear, (sum(won for won, _ in clear), sum(lost for _, lost in clear))]
    if any(won - lost > 2 * math.sqrt(won + lost) for won, lost in totals):
        return moves
    # With a row or two of each of many classes, only the whole can show it.
    is_scrambled = strong >= max(8, int((sizes > 0).sum()) / 2) and counts.trace() < sizes.sum() / 4
    return moves if is_scrambled else {}


def describe_moves(moves: dict[int, int], names: Sequence[str], classes: int) -> tuple[str, str]:
    """What was seen, and the option for the order that fits."""
    named = {label: output for label, output in moves.items() if label < len(names)}
    seen = elide((f"'{names[a]}' as output {b}, not {a}" for a, b in named.items()), 4)
    order = {output: names[label] for label, output in named.items()}
    rest = [label for label in range(min(len(names), classes)) if label not in named]
    displaced = [names[label] for label in rest if label in order]
    order = {label: names[label] for label in rest} | order
    listed = ",".join(
        order.get(output) or (displaced.pop(0) if displaced else f"class{output}")
        for output in range(classes)
    )
    is_listable = classes <= _MOST_NAMES_TO_LIST and listed.count(",") == classes - 1
    return seen, str(Option("classes", listed if is_listable else "FILE"))
