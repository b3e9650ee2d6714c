"""Check how pixels are scaled and ordered, against what the float model shows of its training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from quantize_tool.graph.architecture import nodes_named
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.inputs import ImagePreprocessing
from quantize_tool.job.norm_evidence import GROSS_MISFIT, FirstNorm
from quantize_tool.support.batches import Data, FeedBatch
from quantize_tool.support.options import Option
from quantize_tool.tasks.measures import Reading
from quantize_tool.tasks.scoring import score
from quantize_tool.tasks.task import Outputs, Task

_MOST_ROWS, _MOST_VALUES, _BATCH_ROWS = 256, 1 << 23, 16
#: BatchNorm speaks for a scaling with a misfit below this, and against one this many times worse.
_FITS, _WORSE = 0.4, 2.5
#: The least gain on the labels that counts, and one that leaves no doubt, in points.
_GAIN, _SURE_GAIN = 5, 25
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Scaling:
    """What is done to pixels in 0..1. Channels are reversed first."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    #: True if it was only measured on the data, so that it is near the right one at best.
    is_estimate: bool = False

    def apply(self, pixels: Tensor) -> Tensor:
        return ImagePreprocessing(mean=self.mean, std=self.std, bgr=self.bgr).normalise(pixels)

    def undo(self, x: Tensor) -> Tensor:
        pixels = x * torch.tensor(self.std)[:, None] + torch.tensor(self.mean)[:, None]
        return pixels.flip(1) if self.bgr else pixels

    @property
    def as_options(self) -> str:
        mean, std = (",".join(f"{v:.6g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{Option('mean', mean)} {Option('std', std)}"
            + f" {Option('channel_order', 'bgr')}" * self.bgr
        )


RAW = Scaling(std=(1 / 255,))
_USUAL = Scaling(), RAW, Scaling((0.5,), (0.5,)), Scaling((0.5,))
_USUAL_IN_COLOUR = Scaling(_IMAGENET_MEAN, _IMAGENET_STD), Scaling(_IMAGENET_MEAN, RAW.std)


@dataclass(frozen=True)
class PixelFinding:
    #: The scalings that fit better than the one applied, the best first.
    better: Sequence[Scaling]
    evidence: str
    #: Whether it outweighs what the user or the model's config has stated.
    is_strong: bool = True

    @property
    def certain(self) -> Scaling | None:
        """The best, if it is a usual one and no other usual one fits as well."""
        best, *others = self.better
        return None if best.is_estimate or not all(s.is_estimate for s in others) else best


@dataclass
class PixelCheck:
    """The check for a model of one input. `applied` is what was done to the rows of `data`."""

    model: QuantizedModel
    task: Task
    norm: FirstNorm | None
    data: Data
    applied: Scaling
    channels: int
    knows_scale: bool
    knows_order: bool

    @torch.no_grad()
    def finding(self, by_norm_alone: bool = False) -> PixelFinding | None:
        """What speaks against the scaling applied, if anything does."""
        misfits = self._misfits()
        least = min(misfits.values(), default=math.inf)
        if least < _FITS and misfits[self.applied] > max(_FITS, _WORSE * least):
            fitting = [s for s in misfits if misfits[s] <= 1.5 * least + 0.05]
            return self._by_norm(sorted(fitting, key=misfits.__getitem__), misfits[self.applied])
        if by_norm_alone:
            return None
        if least < _FITS:  # BatchNorm hardly sees the order of the channels in photographs.
            return self._by_labels(self._orders(self.applied))
        if not self.knows_scale and self._shrinks_its_input():
            raw = self._orders(replace(RAW, bgr=self.applied.bgr))
            found = self._by_labels(raw) or PixelFinding(raw[:1], "")
            return PixelFinding(found.better, "the model divides its input itself")
        if self._has_labels:
            return self._by_labels(self._candidates)
        if not self.knows_scale and self._sees_only_raw_pixels():
            raw_pixels = replace(RAW, bgr=self.applied.bgr)
            return PixelFinding([raw_pixels], "the float model gives every image the same answer")
        return None

    @cached_property
    def _batches(self) -> list[FeedBatch]:
        values = math.prod(self.model.quantization.interface.inputs[0].shape[1:])
        rows = max(_BATCH_ROWS, min(_MOST_ROWS, _MOST_VALUES // values))
        return list(Feeder(self.model, self.data, _BATCH_ROWS).draw(rows, 0))

    def _as_planes(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """As (rows, channels, pixels), and the way back."""
        axis = -1 if x.shape[1] != self.channels == x.shape[-1] else 1
        x = x.movedim(axis, 1)
        return x.reshape(len(x), self.channels, -1), lambda y: y.reshape(x.shape).movedim(1, axis)

    def _feed(self, batch: FeedBatch, scaling: Scaling) -> dict[str, Tensor]:
        ((name, x),) = batch.feed.items()
        planes, restore = self._as_planes(x)
        return {name: restore(scaling.apply(self.applied.undo(planes))).contiguous()}

    def _orders(self, scaling: Scaling) -> list[Scaling]:
        """The scaling, and its twin with the other order of channels where that is open."""
        if self.knows_order or self.channels != 3:
            return [scaling]
        if scaling == self.applied and self.knows_scale:
            return [scaling, replace(scaling, bgr=not scaling.bgr)]
        return [scaling, _reversed(scaling)]

    @cached_property
    def _candidates(self) -> list[Scaling]:
        usual = [*_USUAL, *(_USUAL_IN_COLOUR if self.channels == 3 else ())]
        if not self.knows_scale:  # Otherwise it would only undo a change of subject, such as dusk.
            planes = (self._as_planes(x)[0] for b in self._batches for x in b.feed.values())
            pixels = torch.cat([self.applied.undo(x).transpose(0, 1).flatten(1) for x in planes], 1)
            mean, std = (
                tuple(round(v, 3) for v in x.tolist()) for x in (pixels.mean(1), pixels.std(1))
            )
            usual += [Scaling(mean, std, is_estimate=True)] * (min(std) > 0)
        usual = [_reversed(scaling) if self.applied.bgr else scaling for scaling in usual]
        return list(dict.fromkeys(s for each in (self.applied, *usual) for s in self._orders(each)))

    def _misfits(self) -> dict[Scaling, float]:
        """BatchNorm's misfit for every candidate, unless the scaling applied fits."""
        if (norm := self.norm) is None:
            return {}

        def misfit(scaling: Scaling) -> float:
            return norm.misfit(self._feed(batch, scaling) for batch in self._batches)

        if (own := misfit(self.applied)) < _FITS:
            return {self.applied: own}
        return {scaling: misfit(scaling) for scaling in self._candidates}

    def _by_norm(self, fitting: list[Scaling], misfit: float) -> PixelFinding | None:
        """BatchNorm's finding. The labels can overrule it, and choose among what it allows."""
        evidence = "BatchNorm's statistics do not match them"
        if not self._has_labels:
            return PixelFinding(self._one_order(fitting), evidence, misfit > GROSS_MISFIT)
        readings = {scaling: self._reading(scaling) for scaling in fitting}
        if not (kept := [s for s in _leaders(readings) if not _is_worse(readings[s])]):
            return None
        is_strong = misfit > GROSS_MISFIT or self._is_gain(readings[kept[0]])
        return PixelFinding(self._one_order(kept), evidence, is_strong)

    def _by_labels(self, candidates: Sequence[Scaling]) -> PixelFinding | None:
        others = [scaling for scaling in candidates if scaling != self.applied]
        if not (others and self._has_labels):
            return None
        now = self._reading(self.applied)
        if now.against_float or now.float_model > 100 - _GAIN:
            return None
        if self.knows_scale and self._works(now.float_model):
            others = [s for s in others if s in self._orders(self.applied)]
        readings = {scaling: self._reading(scaling) for scaling in others}
        gains = {scaling: found for scaling, found in readings.items() if self._is_gain(found)}
        if not gains:
            return None
        better = self._one_order(sorted(_leaders(gains), key=lambda s: gains[s].drop))
        best = gains[better[0]]
        if -best.drop < _SURE_GAIN and better[0] not in self._orders(self.applied):
            better = [replace(scaling, is_estimate=True) for scaling in better]
        scores = f"{now.float_model:.1f} on them, where it could be {best.quantized:.1f}"
        return PixelFinding(better, f"the float model's {best.measure.name} is {scores}")

    def _one_order(self, scalings: list[Scaling]) -> list[Scaling]:
        """The scalings with the order of channels that was applied, or else all."""
        return [s for s in scalings if s.bgr == self.applied.bgr] or scalings

    @property
    def _has_labels(self) -> bool:
        is_scored = self.task.chance() is not None or self.task.name == "segmentation"
        return is_scored and self.task.reads_labels and self._batches[0].labels is not None

    def _outputs(self, batch: FeedBatch, scaling: Scaling) -> Outputs:
        return Runner(self.model)(self._feed(batch, scaling)).outputs

    @cached_property
    def _present(self) -> dict[int, Outputs]:
        return {id(batch): Runner(self.model)(batch.feed).outputs for batch in self._batches}

    def _reading(self, scaling: Scaling) -> Reading:
        """The float model under this scaling, in the place of `quantized`."""

        def present(batch: FeedBatch) -> Outputs:
            return self._present[id(batch)]

        def tried(batch: FeedBatch) -> Outputs:
            return present(batch) if scaling == self.applied else self._outputs(batch, scaling)

        return score(self.task, self._batches, tried, present).headline

    def _works(self, value: float) -> bool:
        chance = self.task.chance()
        return value > (50 if chance is None else chance + 0.3 * (100 - chance))

    def _is_gain(self, found: Reading) -> bool:
        return self._works(found.quantized) and -found.drop > max(_GAIN, 3 * found.standard_error)

    def _shrinks_its_input(self) -> bool:
        """Whether the model divides by something like 255 before its first layer."""
        layers = nodes_named(self.model, "conv1d", "conv2d", "conv3d", "linear")
        ((name, x),) = self._batches[0].feed.items()

        def first_input(given: Tensor) -> Tensor:
            walk = Walk(self.model, {name: given})
            found: Tensor = next(walk.value(node.args[0]) for node in walk if node is layers[0])
            return found

        if not layers:
            return False
        change = first_input(2 * x) - first_input(x.clone())
        gain = float(change.norm() / x.norm() * math.sqrt(x.numel() / change.numel()))
        return 1 / 400 < gain < 1 / 40

    def _sees_only_raw_pixels(self) -> bool:
        """Whether a trained classifier tells the images apart in 0..255, and hardly does now."""
        weights = (w for w in state_of(self.model).values() if w.ndim > 1 and w.numel())
        is_trained = any(float(w.abs().max()) > 1.001 / math.sqrt(w[0].numel()) for w in weights)
        if not (is_trained and self.task.name == "classes"):
            return False

        def logits(scaling: Scaling) -> Tensor:
            outputs = (self._outputs(batch, scaling) for batch in self._batches[:4])
            return torch.cat(list(map(self.task.class_logits, outputs)))

        if len(now := logits(self.applied)) < _BATCH_ROWS or now.std(0).mean() > 0.1:
            return False
        raw = logits(RAW)
        commonest = [float(x.argmax(1).bincount().max()) / len(x) for x in (now, raw)]
        return commonest[0] > 0.9 > 0.7 > commonest[1] and 0.5 < float(raw.std(0).mean()) < 30


def _reversed(scaling: Scaling) -> Scaling:
    return replace(scaling, mean=scaling.mean[::-1], std=scaling.std[::-1], bgr=not scaling.bgr)


def _is_worse(found: Reading) -> bool:
    return found.drop > max(_GAIN, 2 * found.standard_error)


def _leaders(readings: dict[Scaling, Reading]) -> list[Scaling]:
    """The scalings that the labels cannot tell from the best."""
    best = min(readings.values(), key=lambda found: found.drop)
    margin = max(_GAIN, 1.5 * best.standard_error)
    return [scaling for scaling, found in readings.items() if found.drop <= best.drop + margin]
