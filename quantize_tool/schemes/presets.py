"""Schemes by name. A name may carry options: `ttq:threshold=0.05`, `topk:8`."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from quantize_tool.formats.codecs import widths
from quantize_tool.schemes import activations as inputs
from quantize_tool.schemes.ttq import TTQ
from quantize_tool.schemes.uniform import CodedWeights, Uniform
from quantize_tool.schemes.weights import TWN, Binary, BitNet, Int8Weights, WeightQuantizer
from quantize_tool.support.errors import InputError

FLOAT = "float"
INT8 = "int8"
CODED = "coded"
#: Activations that a run chooses for each layer.
AUTO = "auto"
Built = TypeVar("Built")


@dataclass(frozen=True)
class Scheme:
    """A way to quantize a layer.

    Args:
        name: What `convert`, recipes and checkpoints call it.
        weights: Makes the weight quantizer, given the number of channels.
        activations: The default for the layer's input.

    Example:
        >>> signs = qt.Scheme("signs", qt.WeightQuantizer)
        >>> qt.summary(qt.convert(model, (x,), signs)).layers[1].scheme
        'signs'
    """

    name: str
    weights: Callable[..., WeightQuantizer]
    activations: str = FLOAT

    def register(self) -> "Scheme":
        """Make the name usable in `convert`, in recipes and in checkpoints."""
        if not re.fullmatch(r"[\w-]+", self.name):
            raise InputError(f"'{self.name}' cannot name a scheme. Use letters, digits, _ and -.")
        if self.name == FLOAT or _PRESETS.get(self.name, self) != self:
            raise InputError(f"The scheme name '{self.name}' is built in. Choose another.")
        check_activations(self.activations)
        _REGISTERED[self.name] = self
        return self


_PRESETS = {
    scheme.name: scheme
    for scheme in (
        Scheme("ttq", TTQ),
        Scheme("twn", TWN),
        Scheme("bitnet", BitNet, "int8"),
        Scheme("tnn", TWN, "ternary"),
        Scheme("binary", Binary),
        Scheme("xnor", Binary, "binary"),
        Scheme(INT8, Int8Weights),
        Scheme(CODED, CodedWeights),
    )
}
_REGISTERED: dict[str, Scheme] = {}
_INPUT_QUANTIZERS: dict[str, Callable[..., inputs.InputQuantizer]] = {
    "int8": inputs.Int8Input,
    "int6": inputs.Int6Input,
    "ternary": inputs.TernaryInput,
    "binary": inputs.BinaryInput,
    "step": inputs.StepInput,
    "topk": inputs.TopKInput,
}


def _name_in(spec: str, known: Iterable[str], noun: str) -> str:
    name = spec.partition(":")[0] if isinstance(spec, str) else None
    if name is None or name not in known:
        raise InputError(f"Unknown {noun} '{spec}'. Choose from {', '.join(known)}.")
    return name


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _build(factory: Callable[..., Built], first: Any, spec: str) -> Built:
    options = [option.rpartition("=") for option in spec.partition(":")[2].split(",") if option]
    args = [_number_or_word(value) for key, _, value in options if not key]
    kwargs = {key: _number_or_word(value) for key, _, value in options if key}
    try:
        return factory(first, *args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The options in '{spec}' do not fit ({error}). "
            "Write them as in topk:8, ttq:threshold=0.05 or binary:estimator=bireal."
        ) from error


def width_schemes() -> dict[str, str]:
    """By width, from narrow to wide: the scheme that a layer gets when only its width is chosen."""
    return {width.name: width.name for width in widths()} | {"ternary": "twn"}


def find_scheme(spec: str) -> Scheme:
    """A registered scheme, a preset, or else the evenly spaced levels of a width of that name."""
    plain = (name for name in width_schemes().values() if name not in _PRESETS)
    schemes = _PRESETS | {name: Scheme(name, partial(Uniform, name)) for name in plain}
    schemes |= _REGISTERED
    return schemes[_name_in(spec, schemes, "scheme")]


def weight_quantizer(spec: str, channels: int) -> WeightQuantizer:
    return _build(find_scheme(spec).weights, channels, spec)


def input_quantizer(spec: str, layout: inputs.InputLayout) -> inputs.InputQuantizer:
    name = _name_in(spec, _INPUT_QUANTIZERS, "activations")
    return _build(_INPUT_QUANTIZERS[name], layout, spec)


def is_coarse(activations: str) -> bool:
    """Whether the inputs have only two or three levels."""
    return activations.startswith(("ternary", "binary", "step"))


def check_scheme(spec: str) -> None:
    weight_quantizer(spec, 1)


def check_activations(spec: str) -> None:
    if spec == AUTO:
        raise InputError(
            f"Activations can be '{AUTO}' only for a whole run that fits the model on rows. Name "
            f"them here: {', '.join([FLOAT, *_INPUT_QUANTIZERS])}."
        )
    if spec != FLOAT:
        _name_in(spec, [FLOAT, *_INPUT_QUANTIZERS], "activations")
        input_quantizer(spec, inputs.InputLayout(1, -1))
