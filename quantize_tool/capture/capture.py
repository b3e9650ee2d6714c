"""All that conversion needs to know of a model: its graphs, inputs and weights."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture import custom_functions, gradients, repair
from quantize_tool.capture.adapting import OwnQuantizer, adapted_copy
from quantize_tool.capture.backends import exact_float32
from quantize_tool.capture.copying import other_precisions
from quantize_tool.capture.frozen import settle_frozen, thaw
from quantize_tool.capture.interface import InputSpec, ModelInterface
from quantize_tool.capture.lasting_state import refuse_lasting_state
from quantize_tool.capture.left_alone import unquantizable
from quantize_tool.capture.modes import Mode, ModeTracer
from quantize_tool.capture.overwriting import protect_saved_values
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.programs import is_program, saved_ranges
from quantize_tool.capture.randomness import allow_recurrent_backward, remove_randomness
from quantize_tool.capture.signature import CallSignature, Feed
from quantize_tool.capture.site import Site
from quantize_tool.capture.site_finding import find_sites
from quantize_tool.capture.skeleton import Skeleton
from quantize_tool.capture.tracer_patches import SeparateViews, plain_attention
from quantize_tool.support.errors import InputError
from quantize_tool.support.modules import unwrapped
from quantize_tool.support.seeding import forked_generators


@dataclass(frozen=True)
class Capture:
    """All that is known of a model but its values. It never changes, so copies share it."""

    interface: ModelInterface
    evaluation: Mode
    training: Mode
    sites: dict[str, Site]
    #: Weights that no quantizer can take: name -> (count, reason).
    left_alone: dict[str, tuple[int, str]]
    saved_names: frozenset[str]
    unreached: tuple[str, ...]
    notes: tuple[str, ...]
    own_quantizers: dict[str, OwnQuantizer] = field(repr=False)
    #: False if train mode computes something else, beyond dropout and batch statistics.
    modes_agree: bool
    #: Kept only where forward can also take labels and return a loss.
    skeleton: Skeleton | None = field(repr=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Capture":
        return self


@torch.inference_mode(False)
def capture(
    model: nn.Module, example: Any, trainable: bool = True
) -> tuple[Capture, dict[str, Tensor]]:
    """The capture, and the model's tensors by name. Parameters still share the model's memory."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Cannot convert a {type(model).__name__}. Pass a plain torch.nn.Module.")
    model, notes = unwrapped(model), []
    if widened := other_precisions(model):
        names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in widened))
        notes.append(f"The {names} weights are taken as float32, as are the inputs and outputs.")
    ranges = saved_ranges(model) if is_program(model) else []
    model, own_quantizers = adapted_copy(model, notes)
    frozen = thaw(model)
    # Some models cache a function of their parameters in eval mode, and drop it in train mode.
    probe = ModelProbe(model.train().eval(), CallSignature(model, example, widened))
    state = probe.state
    device = next((tensor.device for tensor in state.values()), torch.device("cpu"))
    feed = {name: x.detach().to(device) for name, x in probe.signature.feed(example).items()}
    with (
        forked_generators(),
        plain_attention(),
        exact_float32(device),
        probe.restoring_attributes(),
    ):
        probe.check_example(feed)
        refuse_lasting_state(probe, feed)
        tracer = ModeTracer(probe, feed, notes, dict(zip(feed, ranges, strict=False)))
        evaluation = tracer.evaluation()
        training = tracer.training(evaluation) if trainable else evaluation
        if trainable:
            notes += _make_trainable(probe, tracer.feed, evaluation, training)
        notes += remove_randomness(evaluation.trace)
        modes_agree = tracer.agree(evaluation, training)
    for mode in (evaluation, training):
        allow_recurrent_backward(mode.trace)
    sites = find_sites(evaluation.trace, state, probe.aliases, frozen - own_quantizers.keys())
    about_frozen = settle_frozen(state, sites, frozen)
    notes += about_frozen if trainable else []
    if not modes_agree:
        notes.append("Train mode gives other outputs. Fine-tuning fits eval mode's, as they ship.")
    output_axes = zip(evaluation.output_names, tracer.output_axes, strict=True)
    interface = ModelInterface(
        probe.signature,
        tuple(InputSpec.of(name, x, tracer.free[name]) for name, x in tracer.feed.items()),
        evaluation.output_names,
        tracer.batch_axes,
        {name: axis for name, axis in output_axes if axis is not None},
        tuple(tracer.limits),
        tuple(tracer.telling_sizes),
    )
    captured = Capture(
        interface,
        evaluation,
        training,
        sites,
        unquantizable(evaluation.trace, state, sites),
        frozenset(model.state_dict()),
        tuple(gradients.unreached_parameters(training.trace, state).values()),
        tuple(dict.fromkeys(notes)),
        own_quantizers,
        modes_agree,
        Skeleton(model) if trainable and probe.signature.label_names else None,
    )
    return captured, state


def _make_trainable(probe: ModelProbe, feed: Feed, evaluation: Mode, training: Mode) -> list[str]:
    """Let gradients through both graphs. Returns notes on what that changed."""
    with SeparateViews():
        notes, functions = [], custom_functions.used_by(probe, feed)
    for mode in (evaluation,) if training is evaluation else (evaluation, training):
        notes += gradients.lift_no_grad(mode.trace, probe.state)
        notes += repair.repair_gradients(mode.trace, probe.state, functions)
        protect_saved_values(probe, mode.trace, feed)
    with SeparateViews():
        return notes + custom_functions.lost_rules(probe, evaluation.trace, feed, functions)
