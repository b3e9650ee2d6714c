"""What each weight is multiplied by in the float model, over all its uses.

This serves weights that cannot be fitted at one point of the graph: shared and recurrent ones.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import arguments, example_shape, op_name
from quantize_tool.capture.site import Call, Site
from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.patches import Sampler
from quantize_tool.fitting.statistics import LONGEST_BLOCK, LayerStatistics
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.support.batches import PADDING_MASK, FeedBatch


def sampler_for(call: Call, site: Site, weights: ErrorWeights | None = None) -> Sampler | None:
    """A sampler of the call's input, if it multiplies patches by the site's rows as they are."""
    named, shape = arguments(call.node), example_shape(call.operand)
    is_transposed = call.role.kind == "transposed conv"
    is_whole = shape in (site.shape, site.shape[::-1]) and site.channel_axis is not None
    if not is_whole or call.name not in site.input_layouts or site.computed:
        return None
    if shape[call.role.channel_axis] != site.channels or (is_transposed and named["groups"] != 1):
        return None
    is_plain = named.get("alpha", 1) == named.get("beta", 1) == 1
    return Sampler(shape[2:], named, is_transposed, weights) if is_plain else None


def is_lookup(call: Call) -> bool:
    return op_name(call.node) == "embedding" and call.operand is call.root


def problem_for(
    reference: QuantizedModel,
    site: Site,
    statistics: LayerStatistics | None,
    weights: Mapping[str, ErrorWeights],
) -> tuple[Tensor, Tensor] | None:
    """A site's target and Gram matrix, if anything is known of its use.

    A table's row is a layer's output, so the covariance of the gradients stands for its inputs'.
    """
    problem = statistics.target_and_gram() if statistics else None
    calls = [c for c in reference.quantization.eval_graph.calls if c.site == site.name]
    if site.kind != "embedding" or site.computed or site.shape[1] > LONGEST_BLOCK:
        return problem
    known = (
        weights[c.node.name].channels() for c in calls if is_lookup(c) and c.node.name in weights
    )
    gram = next((found for found in known if found is not None), None)
    table = state_of(reference)[site.parameter].detach().float()[None, None]
    if problem is None:
        return None if gram is None else (table, gram[None, None])
    # A table that is also a layer's weight serves both uses.
    return table, problem[1] + (torch.eye(site.shape[1]).to(table) if gram is None else gram)


def float_statistics(
    reference: QuantizedModel,
    names: Collection[str],
    batches: Iterable[FeedBatch],
    patches_per_row: Mapping[str, float],
    weights: Mapping[str, ErrorWeights],
    centred: Collection[str] = (),
) -> dict[str, LayerStatistics]:
    """The statistics of the float model's inputs, for each of `names` whose inputs can be told."""
    quantization, runner, state = reference.quantization, Runner(reference), state_of(reference)
    sites, generator = quantization.sites, torch.Generator().manual_seed(0)
    calls: dict[Any, list[Call]] = {}
    for call in quantization.eval_graph.calls:
        if call.site in names and not sites[call.site].computed:
            calls.setdefault(call.node, []).append(call)
    found: dict[str, LayerStatistics] = {}
    for batch in batches if calls else ():
        walk, mask = Walk(reference, runner.prepare(batch.feed)), batch.feed.get(PADDING_MASK)
        for node in filter(calls.__contains__, walk):
            for call, sampler, x in _inputs(calls[node], sites, walk, weights):
                site = sites[call.site]
                if not x.numel():
                    continue
                if site.name not in found:
                    rows, groups = (
                        site.as_rows(state[site.parameter]),
                        sampler.named.get("groups", 1),
                    )
                    found[site.name] = LayerStatistics(rows, groups, site.name in centred)
                most = round(patches_per_row[site.name] * len(batch))
                found[site.name].add(sampler(x, most, generator, mask=mask))
    return found


def _inputs(
    calls: list[Call],
    sites: Mapping[str, Site],
    walk: Walk,
    weights: Mapping[str, ErrorWeights],
) -> Iterator[tuple[Call, Sampler, Tensor]]:
    node = calls[0].node
    if calls[0].role.kind == "recurrent":
        by_operand = dict(_recurrent_inputs(node, walk))
        for call in calls:
            if call.operand in by_operand and call.operand is call.root:
                yield call, Sampler((), {}), by_operand[call.operand]
        return
    for call in calls:
        if sampler := sampler_for(call, sites[call.site], weights.get(node.name)):
            yield call, sampler, walk.value(arguments(node)[call.role.input or ""])


def _recurrent_inputs(node: fx.Node, walk: Walk) -> Iterator[tuple[Any, Tensor]]:
    """Each weight operand of a recurrent operator, with the vectors that it meets."""
    operator, named = op_name(node), arguments(node)
    values = walk.value(named)
    assert callable(node.target)
    if operator.endswith("_cell"):
        hidden = values["hx"][0] if operator == "lstm_cell" else values["hx"]
        yield from ((named["w_ih"], values["input"]), (named["w_hh"], hidden))
        return
    x, directions = values["input"], 1 + values["bidirectional"]
    per_layer = len(named["params"]) // values["num_layers"]
    # The operator hides what passes between its layers, so they are run one at a time.
    for layer in range(values["num_layers"]):
        own = slice(layer * per_layer, (layer + 1) * per_layer)
        states = slice(layer * directions, (layer + 1) * directions)
        hx = [h[states] for h in values["hx"]] if operator == "lstm" else values["hx"][states]
        changed = {"input": x, "hx": hx, "params": values["params"][own], "num_layers": 1}
        output = node.target(**values | changed)[0]
        # Each state but the last is also the next step's input.
        for direction, hidden in enumerate(output.chunk(directions, -1)):
            first = own.start + direction * per_layer // directions
            yield from zip(named["params"][first : first + 2], (x, hidden), strict=True)
        x = output
