"""From a detector's raw outputs to its boxes, by its own processor or by the user's function."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantize_tool.capture.modes import Mode
from quantize_tool.capture.structure import fill_tensors
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError, first_line, is_out_of_memory
from quantize_tool.tasks.boxes import CLASS, SCORE
from quantize_tool.tasks.boxes_precision import MOST_BOXES
from quantize_tool.tasks.task import Outputs

_FORM = (
    "It is called with what the model returns and the input's (height, width). It must return a "
    "list with a dict for each image: boxes [n, 4] as left, top, right and bottom in pixels, "
    "scores [n] in 0..1, and labels [n]."
)


@dataclass(frozen=True)
class Decoder:
    function: Callable[[Any, tuple[int, int]], Any]
    #: What messages call it.
    name: str
    #: True for a model's own processor, which reads every output that a user would.
    is_complete: bool = False


def pictures_in(batch: FeedBatch) -> Tensor:
    """The batch's images, with their channels first."""
    x = next((x for x in batch.feed.values() if x.ndim == 4), None)
    if x is None:
        raise InputError("A detector takes images, but no input of the model has four axes.")
    return x.movedim(3, 1) if x.shape[3] <= 4 < x.shape[1] else x


@dataclass(frozen=True)
class Decoding:
    """A decoder for one model, whose flat outputs it gets as `forward` returns them."""

    decoder: Decoder
    mode: Mode

    def named(self, outputs: Outputs) -> dict[str, Tensor]:
        """The outputs of eval mode. In train mode a model may add some, which renames the first."""
        first = next(iter(outputs.values()))
        found = {name: outputs.get(name, first) for name in self.mode.output_names}
        return {name: x.float() if x.is_floating_point() else x for name, x in found.items()}

    def __call__(self, outputs: Outputs, batch: FeedBatch) -> list[Tensor]:
        """Each image's best boxes, by falling score. Gradients pass, if the decoder lets them."""
        # Copies, as a decoder may well work in place.
        copies = {name: x.clone() for name, x in self.named(outputs).items()}
        height, width = pictures_in(batch).shape[2:]
        try:
            given = self.decoder.function(fill_tensors(self.mode.template, copies), (height, width))
            if not isinstance(given, Sequence | Tensor) or len(given) != len(batch):
                raise ValueError(f"it returned no list of {len(batch)} image(s)")
            return list(map(_as_boxes, given))
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.decoder.name} failed ({first_line(error)}). {_FORM}"
            ) from error

    def outputs_read(self, outputs: Outputs, batch: FeedBatch) -> frozenset[str]:
        """Those that the boxes depend on. None at all if no gradient passes, as through NumPy."""
        leaves = {
            name: x.detach().requires_grad_()
            for name, x in self.named(outputs).items()
            if x.is_floating_point()
        }
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            try:
                total = torch.stack([x.sum() for x in self({**outputs, **leaves}, batch)]).sum()
                gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
            except (InputError, RuntimeError):
                return frozenset()
        return frozenset(n for n, x in zip(leaves, gradients, strict=True) if x is not None)


def _as_boxes(given: Any) -> Tensor:
    """One image's, from a dict as torchvision has it, or rows of (corners, score, class)."""
    if isinstance(given, Mapping):
        if missing := {"boxes", "scores"} - given.keys():
            raise ValueError(f"an image's dict lacks {min(missing)}")
        corners, scores = (torch.as_tensor(given[key]).float() for key in ("boxes", "scores"))
        classes = torch.as_tensor(given.get("labels", [0] * len(scores))).to(scores)
        corners = corners if corners.numel() else corners.reshape(0, 4)
        if corners.shape != (len(scores), 4) or not scores.shape == classes.shape == (len(scores),):
            shapes = ", ".join(str(list(x.shape)) for x in (corners, scores, classes))
            raise ValueError(f"an image's boxes, scores and labels have the shapes {shapes}")
        boxes = torch.column_stack([corners, classes, scores])
    elif getattr(given, "ndim", 0) == 2 and given.shape[1] == 6:
        boxes = torch.as_tensor(given).float()[:, [0, 1, 2, 3, 5, 4]]
    else:
        raise ValueError(f"it returned a {type(given).__name__} for an image")
    boxes = boxes[boxes.isfinite().all(1)]  # A broken file finds nothing there.
    scores, classes = boxes[:, SCORE].detach(), boxes[:, CLASS].detach()
    if (strays := scores[(scores < 0) | (scores > 1)]).numel():
        raise ValueError(f"it returned the score {float(strays[0]):.3g}")
    if (strays := classes[(classes < 0) | (classes % 1 != 0)]).numel():
        raise ValueError(f"it returned the label {float(strays[0]):.3g}")
    return boxes[scores.argsort(descending=True, stable=True)[:MOST_BOXES]]
