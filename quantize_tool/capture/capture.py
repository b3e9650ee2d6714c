"""All that conversion needs to know of a model: its graphs, inputs and weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture import custom_functions, gradients, repair
from quantize_tool.capture.batch_axis import BatchAxes
from quantize_tool.capture.copying import OwnQuantizer, copy_model
from quantize_tool.capture.left_alone import unquantizable
from quantize_tool.capture.modes import Mode, ModeTracer
from quantize_tool.capture.probing import Probe
from quantize_tool.capture.randomness import remove_randomness
from quantize_tool.capture.signature import CallSignature, Feed, InputSpec
from quantize_tool.capture.sites import Site, find_sites
from quantize_tool.capture.tracer_patches import plain_attention

__all__ = ["Capture", "Mode", "capture"]


@dataclass(frozen=True)
class Capture:
    """All that is known of a model but its values. It never changes, so copies share it."""

    signature: CallSignature
    inputs: tuple[InputSpec, ...]
    evaluation: Mode
    training: Mode
    sites: dict[str, Site]
    #: Weights that no quantizer can take: name -> (count, reason).
    left_alone: dict[str, tuple[int, str]]
    saved_names: frozenset[str]
    unreached: tuple[str, ...]
    notes: tuple[str, ...]
    own_quantizers: dict[str, OwnQuantizer] = field(repr=False)
    batch_axes: BatchAxes

    def __deepcopy__(self, memo: dict[int, Any]) -> "Capture":
        return self

    @property
    def is_batch_first(self) -> bool:
        """Whether every input has a batch, on its first axis."""
        return all(self.batch_axes.get(spec.name) == 0 for spec in self.inputs)

    def rows_in(self, feed: Feed) -> int:
        name, axis = next(iter(self.batch_axes.items()))
        return feed[name].shape[axis]

    def random_feed(self, rows: int, generator: torch.Generator | None = None) -> Feed:
        feed = {}
        for spec in self.inputs:
            axis = self.batch_axes.get(spec.name)
            shape = tuple(rows if at == axis else size for at, size in enumerate(spec.shape))
            feed[spec.name] = replace(spec, shape=shape).sample(generator)
        return feed


def capture(
    model: nn.Module, example: Any, trainable: bool = True
) -> tuple[Capture, dict[str, Tensor]]:
    """The capture, and the model's tensors by name. Parameters still share the model's memory."""
    notes: list[str] = []
    model, own_quantizers = copy_model(model, notes)
    # Some models cache a function of their parameters in eval mode, and drop it in train mode.
    probe = Probe(model.train().eval(), CallSignature(model, example))
    state = probe.state
    device = next((tensor.device for tensor in state.values()), torch.device("cpu"))
    feed = {name: x.detach().to(device) for name, x in probe.signature.feed(example).items()}
    with torch.random.fork_rng(), plain_attention():
        probe.check_example(feed)
        tracer = ModeTracer(probe, feed, notes)
        training = evaluation = tracer.evaluation()
        if trainable:
            training = tracer.training(evaluation)
            functions = custom_functions.used_by(probe, tracer.feed)
            for mode in (evaluation,) if training is evaluation else (evaluation, training):
                notes += repair.repair_gradients(mode.trace, state, functions)
            notes += custom_functions.lost_rules(probe, evaluation.trace, tracer.feed, functions)
    notes += remove_randomness(evaluation.trace)
    sites = find_sites(evaluation.trace, state, probe.aliases)
    captured = Capture(
        probe.signature,
        tuple(InputSpec.of(name, x, tracer.free[name]) for name, x in tracer.feed.items()),
        evaluation,
        training,
        sites,
        unquantizable(evaluation.trace, state, sites),
        frozenset(model.state_dict()),
        tuple(gradients.unreached_parameters(training.trace, state).values()),
        tuple(dict.fromkeys(notes)),
        own_quantizers,
        tracer.batch_axes,
    )
    return captured, state
