"""Rows from a data file, laid out as a sequence-first model takes them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from quantize_tool.capture.adapting import adapted_copy
from quantize_tool.capture.batch_axis import axes_for_rows
from quantize_tool.capture.copying import other_precisions
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.signature import CallSignature
from quantize_tool.capture.tracer_patches import plain_attention
from quantize_tool.support.batches import Batch
from quantize_tool.support.modules import unwrapped
from quantize_tool.support.seeding import forked_generators


@torch.inference_mode(False)
def as_model_takes(model: nn.Module, rows: Batch) -> Batch:
    """The batch, with its rows on the second axis of any input that wants them there."""
    tensors = [*rows.args, *rows.kwargs.values()]
    if all(x.ndim < 2 + x.is_floating_point() for x in tensors):
        return rows
    model = unwrapped(model)
    copied = adapted_copy(model, [])[0].eval()
    probe = ModelProbe(copied, CallSignature(copied, rows, other_precisions(model)))
    given = probe.signature.feed(rows)
    device = next((tensor.device for tensor in probe.state.values()), None)
    with forked_generators(), plain_attention():
        axes = axes_for_rows({name: x.to(device) for name, x in given.items()}, probe.outputs)
    by_id = {id(x): axes[name] for name, x in probe.signature.tensors(rows).items()}

    def moved(x: Tensor) -> Tensor:
        return x.movedim(0, by_id.get(id(x), 0)).contiguous()

    kwargs = {name: moved(x) for name, x in rows.kwargs.items()}
    return replace(rows, args=tuple(map(moved, rows.args)), kwargs=kwargs)
