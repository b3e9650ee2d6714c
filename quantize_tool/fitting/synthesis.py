"""Make inputs from the float model alone."""

import time
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.capture.capture import Capture
from quantize_tool.capture.nodes import arguments, reachable
from quantize_tool.capture.signature import Feed
from quantize_tool.fitting.augmenting import shifted
from quantize_tool.graph.architecture import default_batch_size, tracked_norms, work_per_row
from quantize_tool.graph.model import QuantizedModel, device_of
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.support.batches import Batch, Rows
from quantize_tool.support.listener import Listener
from quantize_tool.tasks.task import Task

#: Multiply-adds of forward passes to spend: a count, not a time, so that runs are repeatable.
_BUDGET = 1e12
_STEPS = 100
#: In deviations of the input.
_RATE = 0.25
_CLASS_WEIGHT = 0.1
_RESAMPLINGS = 4


class SyntheticRows(Rows):
    """Rows along each input's own batch axis. An input without one goes with every batch."""

    def __init__(self, feed: Feed, captured: Capture) -> None:
        self._feed, self._captured = feed, captured
        # Remembered outputs are looked up along their first axis.
        self.repeatable = captured.is_batch_first

    def __len__(self) -> int:
        return self._captured.rows_in(self._feed)

    def take(self, indices: Sequence[int]) -> Batch:
        rows, axes = torch.as_tensor(indices, dtype=torch.int64), self._captured.batch_axes
        taken = {name: self._feed[name].index_select(axis, rows) for name, axis in axes.items()}
        return Batch(kwargs=self._feed | taken)


def synthesise(reference: QuantizedModel, task: Task, listener: Listener, deadline: float) -> Feed:
    """Rows for each batched input, on the CPU. Draws from torch's global generator."""
    runner, size = Runner(reference), default_batch_size(reference)
    captured = reference.quantization.capture
    specs = captured.inputs
    tables = _vocabularies(reference)
    work = work_per_row(reference) * (_RESAMPLINGS if tables else _STEPS)
    batches = int(min(max(_BUDGET / (work * size), 2), 1024 / size))
    made: list[Feed] = []
    for number in range(batches):
        feed = captured.random_feed(size)
        feed |= {name: torch.randint_like(feed[name], rows) for name, rows in tables.items()}
        feed = {name: x.to(device_of(reference)) for name, x in feed.items()}
        free = [s.name for s in specs if feed[s.name].is_floating_point() and s.statistics[1] > 0]
        if free:
            feed = _optimise(runner, task, feed, free, deadline)
        elif tables and captured.is_batch_first:
            feed = _resample_tokens(runner, task, feed, tables)
        made.append(feed)
        listener.progress("Synthesising inputs", (number + 1) / batches, rows=size)
        if time.monotonic() > deadline:
            break
    listener.progress("Synthesising inputs", 1)
    joined = {
        name: torch.cat([feed[name] for feed in made], axis)
        for name, axis in captured.batch_axes.items()
    }
    return {name: x.cpu() for name, x in (made[0] | joined).items()}


def _vocabularies(model: QuantizedModel) -> dict[str, int]:
    """For each input of token numbers, how many there are."""
    graph, captured = model.quantization.eval_graph, model.quantization.capture
    specs = dict(zip(graph.trace.input_nodes, captured.inputs, strict=True))
    sizes: dict[str, int] = {}
    for call in graph.calls:
        site = captured.sites[call.site]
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
    """A language model rewrites the random tokens with its own predictions; others keep them."""
    name, vocabulary = next(iter(tables.items()))
    for _ in range(_RESAMPLINGS):
        for rows in torch.arange(len(feed[name])).split(4):
            logits = runner({key: x[rows] for key, x in feed.items()}).outputs[task.output]
            if feed[name].ndim != 2 or logits.shape != (*feed[name][rows].shape, vocabulary):
                return feed
            predicted = torch.distributions.Categorical(logits=logits[:, :-1]).sample()
            feed[name][rows, 1:] = predicted.to(feed[name].dtype)
    return feed


def _optimise(runner: Runner, task: Task, feed: Feed, free: list[str], deadline: float) -> Feed:
    """Move the inputs until each BatchNorm sees its stored statistics and each row has a class.

    Without BatchNorm only the classes guide them, so they are held near smooth noise.
    """
    model = runner.model
    norms = set(tracked_norms(model))
    if not norms and not task.has_class_logits:
        return feed
    starts = {name: feed[name] if norms else _smoothed(feed[name]) for name in free}
    moving = {name: start.clone().requires_grad_() for name, start in starts.items()}
    groups = [{"params": [x], "lr": _RATE * float(starts[n].std())} for n, x in moving.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    names, targets = model.quantization.capture.evaluation.output_names, None
    for _ in range(_STEPS):
        varied = {name: shifted(x) if x.ndim >= 4 else x for name, x in moving.items()}
        walk = Walk(model, runner.prepare(feed | varied))
        terms = [_statistics_gap(walk.value(arguments(node))) for node in walk if node in norms]
        if task.has_class_logits:
            logits = task.class_logits(dict(zip(names, walk.outputs, strict=True)))
            if targets is None:
                targets = torch.randint(logits.shape[1], (len(logits),)).to(logits.device)
            terms.append(_CLASS_WEIGHT * F.cross_entropy(logits, targets))
        if not norms:
            terms += [(x - starts[n]).square().mean() / starts[n].var() for n, x in moving.items()]
        optimizer.zero_grad()
        torch.autograd.backward(torch.stack(terms).sum(), inputs=list(moving.values()))
        optimizer.step()
        schedule.step()
        if time.monotonic() > deadline:
            break
    return feed | {name: x.detach() for name, x in moving.items()}


def _smoothed(noise: Tensor) -> Tensor:
    if noise.ndim != 4:
        return noise
    blurred = F.avg_pool2d(noise, 5, 1, 2, count_include_pad=False)
    return (blurred - blurred.mean()) * (noise.std() / blurred.std()) + noise.mean()


def _statistics_gap(norm: Mapping[str, Tensor]) -> Tensor:
    """The distance of the batch's mean and deviation from the stored ones, in deviations."""
    rows = norm["input"].movedim(1, -1).flatten(0, -2)
    mean = rows.mean(0)
    deviation = ((rows.square().mean(0) - mean**2).clamp(min=0) + norm["eps"]).sqrt()
    stored = (norm["running_var"] + norm["eps"]).sqrt()
    gaps = torch.stack([(mean - norm["running_mean"]) / stored, deviation / stored - 1])
    return (gaps.square().mean() + 1e-12).sqrt()
