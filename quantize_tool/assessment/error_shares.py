"""Each layer's share of the error in the model's outputs, for the report."""

from collections.abc import Mapping

import torch

from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.model import state_of
from quantize_tool.graph.plan import Plan
from quantize_tool.graph.running import Runner
from quantize_tool.job.job import Job
from quantize_tool.run.run import Run
from quantize_tool.schemes.presets import FLOAT, weight_quantizer
from quantize_tool.support.batches import Data, FeedBatch

#: Multiply-adds to spend, and the most that the fewest rows may take.
_BUDGET, _LIMIT = 3e11, 2e12
_FEWEST_ROWS, _MOST_ROWS = 2, 32


def as_shares(errors: Mapping[str, float]) -> dict[str, float]:
    total = sum(errors.values())
    return {name: error / total for name, error in errors.items()} if total > 0 else {}


@torch.no_grad()
def errors_alone(job: Job, plan: Plan, data: Data, run: Run) -> dict[str, float]:
    """The distillation loss when one layer's weights are rounded, and all else stays in float.

    Empty where that would take too long.
    """
    model, task = job.reference, job.scoring_task
    names = [n for n, c in plan.items() if c.scheme != FLOAT and not job.sites[n].computed]
    work = work_per_row(model) * len(names)
    if task is None or not names or work * _FEWEST_ROWS > _LIMIT:
        return {}
    rows = int(min(max(_BUDGET / work, _FEWEST_ROWS), _MOST_ROWS))
    drawn = next(job.feeder(data).draw(rows, 0))
    rows = min(rows, len(drawn))
    batch = FeedBatch(with_rows(drawn.feed, job.interface.batch_axes, rows), None, count=rows)
    runner, state, errors = Runner(model), state_of(model), {}
    expected = runner(batch.feed).outputs
    for name in names:
        if run.is_late:
            return {}
        site = job.sites[name]
        tensor, quantizer = (
            state[site.parameter],
            weight_quantizer(plan[name].scheme, site.channels),
        )
        original = tensor.data
        quantizer.eval().fit(site.as_rows(original))
        # The memory is shared with the caller's model, so it is swapped and not written to.
        tensor.data = site.from_rows(quantizer(site.as_rows(original)))
        try:
            loss = task.distillation_loss(runner(batch.feed).outputs, expected, batch)
        finally:
            tensor.data = original
        errors[name] = max(float(loss.nan_to_num(1e9, 1e9)), 0)
    return errors
