"""Parameters without `requires_grad`: fixed tables, and layers that were learned, then frozen."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from quantize_tool.capture.nodes import bias_argument, op_name
from quantize_tool.capture.operators import OPTIONAL_KINDS
from quantize_tool.capture.site import Call, Site

#: More frozen layers than this are a backbone.
_MOST_TABLES = 4
_LARGEST_CODE = 127


def exact_step(values: Tensor) -> Tensor | None:
    """A step of which every value is a multiple that 8 bits can hold, if there is one."""
    values = values.detach().flatten().cpu().double().abs()
    for sample in (values[:256], values):  # The first few rule out a learned weight at once.
        levels = sample.unique()
        if len(levels) > _LARGEST_CODE + 1:
            return None
    steps = levels[-1] / torch.arange(1, _LARGEST_CODE + 1)
    codes = levels / steps[:, None]
    fitting = steps[((codes - codes.round()).abs() < 1e-5).all(1)]
    return fitting[0].float() if len(fitting) else None


def _looks_designed(weight: Tensor, call: Call) -> bool:
    """Whether a weight is on a grid or is its own mirror image, which training never leaves."""
    has_window = "conv" in call.role.kind and weight.shape[-1] > 1
    is_mirrored = has_window and torch.allclose(weight.abs(), weight.abs().flip(-1), rtol=1e-4)
    return bool(weight.any()) and (is_mirrored or exact_step(weight) is not None)


def _is_bare(call: Call) -> bool:
    """Whether a layer lacks both a bias and a normalisation, as a learned one seldom does."""
    has_bias = bias_argument(call.node) is not None
    is_normalised = any(op_name(user).endswith("_norm") for user in call.node.users)
    return not (has_bias or is_normalised or call.role.kind == "recurrent")


def fixed_tables(
    calls: Sequence[Call], state: Mapping[str, Tensor], frozen: Collection[str]
) -> set[str]:
    """The parameters of those layers that were written down and never learned."""
    layers = {call.parameter: call for call in calls}
    candidates = {name: call for name, call in layers.items() if name in frozen}
    designed = {name for name, call in candidates.items() if _looks_designed(state[name], call)}
    # Weights on a grid throughout come from an earlier quantization.
    tables = designed if 2 * len(designed) <= len(layers) else set()
    others = candidates.keys() - tables
    if len(others) <= _MOST_TABLES and len(others) <= len(layers) - len(candidates):
        tables |= {name for name in others if _is_bare(layers[name])}
    return tables


def thaw(model: nn.Module) -> frozenset[str]:
    """The names of the frozen parameters. If that is all of them, they are made trainable."""
    floats = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    frozen = frozenset(name for name, parameter in floats.items() if not parameter.requires_grad)
    for name in frozen if len(frozen) == len(floats) else ():
        floats[name].requires_grad_(floats[name].ndim > 1 or _is_named_as_learned(name))
    return frozen


def _is_named_as_learned(name: str) -> bool:
    return any(word in name.rpartition(".")[2] for word in ("weight", "bias"))


def settle_frozen(
    state: Mapping[str, Tensor], sites: Mapping[str, Site], frozen: Collection[str]
) -> list[str]:
    """Freeze again what `thaw` took for learned and is not. Returns notes on what will train."""
    tables = {site.parameter for site in sites.values() if site.is_fixed}
    learned = {s.parameter for s in sites.values() if s.kind not in OPTIONAL_KINDS} - tables
    for name in frozen:
        if name in tables or not (name in learned or _is_named_as_learned(name)):
            state[name].requires_grad_(False)
    if any(state[name].requires_grad for name in frozen):
        return ["Every parameter was frozen, so the converted model's layers were made trainable."]
    if still := sorted(learned.intersection(frozen)):
        return [
            f"Fine-tuning moves only the scales of {len(still)} frozen layer(s), such as "
            f"{still[0]}. To train them too, call requires_grad_(True) on them before converting."
        ]
    return []
