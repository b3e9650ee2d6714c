"""How one layer is quantized."""

from dataclasses import dataclass

from quantize_tool.formats.weight_formats import WeightFormat
from quantize_tool.schemes.presets import FLOAT, weight_quantizer


@dataclass(frozen=True)
class LayerConfig:
    #: A scheme with its options, or "float".
    scheme: str
    activations: str = FLOAT
    #: Why the layer does not follow the model's scheme. It is only ever shown.
    reason: str = ""
    #: The user chose the weights' scheme, so no search may change it.
    pinned: bool = False

    @property
    def has_integer_inputs(self) -> bool:
        return self.activations in ("int8", "int6")

    @property
    def format(self) -> WeightFormat | None:
        """None for float weights."""
        return None if self.scheme == FLOAT else weight_quantizer(self.scheme, 1).format
