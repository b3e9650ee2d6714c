"""Make inputs from the float model alone."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.capture.interface import InputSpec, ModelInterface
from quantize_tool.capture.nodes import arguments, reachable
from quantize_tool.capture.signature import Feed
from quantize_tool.fitting.augmenting import is_image, shifted
from quantize_tool.fitting.drawing import drawn_images, mosaics
from quantize_tool.graph.architecture import default_batch_size, tracked_norms, work_per_row
from quantize_tool.graph.model import QuantizedModel, device_of
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.run.run import Run
from quantize_tool.support.batches import Batch, Rows
from quantize_tool.tasks.task import Task

#: Multiply-adds of forward passes to spend: a count, not a time, so that runs are repeatable.
_BUDGET = 1e12
_FEWEST_STEPS, _STEPS = 25, 100
_FEWEST_IMAGES, _MOST_ROWS = 128, 1024
#: Larger images are optimised at this size, and then laid side by side.
_TILE = 160
#: Changes to an image are added at these coarsenesses, as photographs are mostly smooth.
_COARSENESS = (1, 3, 9)
#: Multiply-adds of a forward pass over all the rows, where more rows cost nothing to make.
_FITTING_BUDGET = 1.5e12
#: In deviations of the input.
_RATE = 0.25
_CLASS_WEIGHT = 0.1
_RESAMPLINGS = 4


class SyntheticRows(Rows):
    """Rows along each input's own batch axis. An input without one goes with every batch."""

    def __init__(self, feed: Feed, interface: ModelInterface) -> None:
        self._feed, self._interface = feed, interface
        # Remembered outputs are looked up along their first axis.
        self.repeatable = interface.is_batch_first

    def __len__(self) -> int:
        return self._interface.rows_in(self._feed)

    def take(self, indices: Sequence[int]) -> Batch:
        rows, axes = torch.as_tensor(indices, dtype=torch.int64), self._interface.batch_axes
        taken = {name: self._feed[name].index_select(axis, rows) for name, axis in axes.items()}
        return Batch(kwargs=self._feed | taken)


def synthesise(reference: QuantizedModel, task: Task, run: Run) -> Feed:
    """Rows for each batched input, on the CPU. Draws from torch's global generator."""
    runner, size = Runner(reference), default_batch_size(reference)
    interface, tables = reference.quantization.interface, _vocabularies(reference)
    example = interface.random_feed(1)
    free = [s for s in interface.inputs if example[s.name].is_floating_point() and s.statistics[1]]
    images = [
        s for s in free if is_image(example[s.name]) and interface.batch_axes.get(s.name) == 0
    ]
    work = work_per_row(reference)
    plenty = int(min(max(_FITTING_BUDGET / work, _FEWEST_IMAGES), _MOST_ROWS))
    tile = _tile(reference, images[0]) if len(interface.inputs) == len(images) == 1 else None
    steps = _RESAMPLINGS if tables else _STEPS
    if images:
        work *= math.prod(tile) / math.prod(images[0].shape[2:]) if tile else 1
        steps = int(min(max(4 * _BUDGET / (work * _MOST_ROWS), _FEWEST_STEPS), _STEPS))
    rows = min(max(_BUDGET / (work * steps), _FEWEST_IMAGES if images else 2 * size), _MOST_ROWS)
    if images and not tracked_norms(reference) and (rows < plenty or not task.has_class_logits):
        # Without stored statistics, steps add less to drawn images than more images do.
        steps, rows = 0, plenty
    batches = int(rows // size)
    made: list[Feed] = []
    for number in range(batches):
        run.listener.progress("Synthesising inputs", number / batches, rows=size * bool(number))
        feed = interface.random_feed(size)
        feed |= {name: torch.randint_like(feed[name], count) for name, count in tables.items()}
        feed |= {spec.name: _drawn(reference, spec, size, tile) for spec in images}
        feed = {name: x.to(device_of(reference)) for name, x in feed.items()}
        if free and steps:
            feed = _optimise(runner, task, feed, [spec.name for spec in free], steps, run)
        elif tables and interface.is_batch_first:
            feed = _resample_tokens(runner, task, feed, tables)
        made.append({name: x.cpu() for name, x in feed.items()})
        if run.is_late:
            break
    joined = {
        name: torch.cat([feed[name] for feed in made], axis)
        for name, axis in interface.batch_axes.items()
    }
    if tile:
        joined = {name: mosaics(x, plenty, *images[0].shape[2:]) for name, x in joined.items()}
    run.listener.progress("Synthesising inputs", 1)
    return made[0] | joined


def _tile(reference: QuantizedModel, spec: InputSpec) -> tuple[int, int] | None:
    """A smaller size at which to match the model's BatchNorm, if it takes one."""
    tile = min(spec.shape[2], _TILE), min(spec.shape[3], _TILE)
    if tile == spec.shape[2:] or not {2, 3} <= set(spec.dynamic) or not tracked_norms(reference):
        return None
    x = torch.zeros(2, spec.shape[1], *tile, dtype=getattr(torch, spec.dtype))
    try:
        Runner(reference)({spec.name: x.to(device_of(reference))})
    except (RuntimeError, ValueError):
        return None
    return tile


def _drawn(
    model: QuantizedModel, spec: InputSpec, count: int, tile: tuple[int, int] | None
) -> Tensor:
    """Drawn images, normalised as the model's own are, or else as the example was."""
    images = drawn_images(count, spec.shape[1], *(tile or spec.shape[2:]))
    stated = model.quantization.metadata.get("preprocessing") or {}
    if stated.get("std") and len(stated["std"]) in (1, spec.shape[1]) and stated.get("mean"):
        mean, deviation = (torch.tensor(stated[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = (images - mean) / deviation
    else:
        images = (images - images.mean()) / images.std() * spec.statistics[1] + spec.statistics[0]
    return images.to(getattr(torch, spec.dtype))


def _vocabularies(model: QuantizedModel) -> dict[str, int]:
    """For each input of token numbers, how many there are."""
    graph, interface = model.quantization.eval_graph, model.quantization.interface
    specs = dict(zip(graph.trace.input_nodes, interface.inputs, strict=True))
    sizes: dict[str, int] = {}
    for call in graph.calls:
        site = model.quantization.sites[call.site]
        if call.role.kind == "embedding" and not site.is_positional:
            sources = reachable(
                [arguments(call.node)["indices"]], lambda node: node.all_input_nodes[:1]
            )
            for spec in (specs[node] for node in sources & specs.keys()):
                if (
                    spec.dtype.startswith("int")
                    and "mask" not in spec.name
                    and "type" not in spec.name
                ):
                    sizes.setdefault(spec.name, site.shape[0])
    return sizes


@torch.no_grad()
def _resample_tokens(runner: Runner, task: Task, feed: Feed, tables: Mapping[str, int]) -> Feed:
    """Rewrite random tokens with a language model's own predictions. Other models keep them."""
    name, vocabulary = next(iter(tables.items()))
    for _ in range(_RESAMPLINGS):
        for rows in torch.arange(len(feed[name])).split(4):
            logits = runner({key: x[rows] for key, x in feed.items()}).outputs[task.output]
            if feed[name].ndim != 2 or logits.shape != (*feed[name][rows].shape, vocabulary):
                return feed
            predicted = torch.distributions.Categorical(logits=logits[:, :-1]).sample()
            feed[name][rows, 1:] = predicted.to(feed[name].dtype)
    return feed


def _optimise(
    runner: Runner, task: Task, feed: Feed, free: list[str], steps: int, run: Run
) -> Feed:
    """Move the inputs until each BatchNorm sees its stored statistics and each row has a class.

    Without BatchNorm only the classes guide them, so they are held near where they start.
    """
    model = runner.model
    norms = set(tracked_norms(model))
    if not norms and not task.has_class_logits:
        return feed
    changes = {name: _zero_changes(feed[name]) for name in free}
    leaves = [part for parts in changes.values() for part in parts]
    groups = [
        {"params": parts, "lr": _RATE * float(feed[name].std()) / len(parts)}
        for name, parts in changes.items()
    ]

    def moved() -> Feed:
        return {
            n: sum((_enlarged(p, feed[n]) for p in parts), feed[n]) for n, parts in changes.items()
        }

    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    names, targets = model.quantization.interface.output_names, None
    for _ in range(steps):
        moving = moved()
        varied = {name: shifted(x) if x.ndim >= 4 else x for name, x in moving.items()}
        walk = Walk(model, runner.prepare(feed | varied))
        terms = [_statistics_gap(walk.value(arguments(node))) for node in walk if node in norms]
        if task.has_class_logits:
            logits = task.class_logits(dict(zip(names, walk.outputs, strict=True)))
            if targets is None:
                targets = torch.randint(logits.shape[1], (len(logits),)).to(logits.device)
            terms.append(_CLASS_WEIGHT * F.cross_entropy(logits, targets))
        if not norms:
            terms += [(x - feed[n]).square().mean() / feed[n].var() for n, x in moving.items()]
        optimizer.zero_grad()
        torch.autograd.backward(torch.stack(terms).sum(), inputs=leaves)
        optimizer.step()
        schedule.step()
        if run.is_late:
            break
    return feed | {name: x.detach() for name, x in moved().items()}


def _zero_changes(x: Tensor) -> list[Tensor]:
    shapes = [tuple(x.shape)]
    if is_image(x):
        shapes = [(*x.shape[:2], *(-(-size // k) for size in x.shape[2:])) for k in _COARSENESS]
    return [x.new_zeros(shape, requires_grad=True) for shape in shapes]


def _enlarged(change: Tensor, x: Tensor) -> Tensor:
    if change.shape == x.shape:
        return change
    enlarged: Tensor = F.interpolate(change, x.shape[2:], mode="bilinear")
    return enlarged


def _statistics_gap(norm: Mapping[str, Tensor]) -> Tensor:
    """The distance of the batch's mean and deviation from the stored ones, in deviations."""
    rows = norm["input"].movedim(1, -1).flatten(0, -2)
    mean = rows.mean(0)
    deviation = ((rows.square().mean(0) - mean**2).clamp(min=0) + norm["eps"]).sqrt()
    stored = (norm["running_var"] + norm["eps"]).sqrt()
    gaps = torch.stack([(mean - norm["running_mean"]) / stored, deviation / stored - 1])
    return (gaps.square().mean() + 1e-12).sqrt()
