"""The error that each layer would add to the model's result at each of its widths."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantize_tool.fitting import rounding
from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.fitting.grid import CodeGrid
from quantize_tool.fitting.sketches import LayerCurvature
from quantize_tool.fitting.statistics import as_blocks
from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.graph.walk import float_rows
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.search.widths import Options, WidthFrontier
from quantize_tool.support.products import product

#: Weight rows that stand for a layer when its widths are compared.
_SAMPLED_ROWS = 128


@torch.no_grad()
def width_frontier(calibrator: Calibrator, options: Options, run: Run) -> WidthFrontier:
    """The best plans among these options, by each layer's curvature."""
    reference = calibrator.feeder.model
    names = [name for name, configs in options.items() if len(configs) > 1]
    narrowest = {name: configs[0] for name, configs in options.items()}
    layers = calibrator.weighing.curvature(narrowest, run).layers
    effects = {name: [0.0] for name in options}
    for name, rows in float_rows(reference, names):
        codecs = [config.codec for config in options[name]]
        effects[name] = errors_by_codec(rows.float(), layers[name], codecs)
    return WidthFrontier(reference.quantization.sites, options, distributed.from_first(effects))


def errors_by_codec(
    rows: Tensor, curvature: LayerCurvature, codecs: Sequence[Codec | None]
) -> list[float]:
    """What compensated rounding adds with each codec, scaled up from some of the rows."""
    inputs, target = (
        curvature.damped_inputs(),
        as_blocks(rows.reshape(*curvature.importance.shape, -1)),
    )
    every = -(-target.shape[2] // _SAMPLED_ROWS)
    sample = target[:, :, ::every]
    carry = rounding.factored(inputs)[0] if curvature.is_full else None

    def error(grid: CodeGrid) -> float:
        problem = rounding.Problem(sample, inputs, grid)
        if carry is None:
            step = problem.plain_step()
            lost = (grid.nearest(sample / step) * step - sample).square() * inputs[:, :, None]
        else:
            found = rounding.search_steps(problem, carry, (1.0, 1.2))
            gap = found.levels * found.step - sample
            lost = product(gap, inputs) * gap
        share = lost.sum() / sample.square().sum().clamp(min=1e-30)
        return float(share * (curvature.importance * target.square().sum((1, 3))).sum() / 2)

    return [error(CodeGrid(codec)) if codec else 0.0 for codec in codecs]
