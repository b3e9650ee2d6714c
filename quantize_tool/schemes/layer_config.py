"""How one layer is quantized."""

from dataclasses import dataclass
from functools import lru_cache

from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.schemes.presets import CODED, FLOAT, weight_quantizer
from quantize_tool.schemes.uniform import CodedWeights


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
    def codec(self) -> Codec | None:
        """What stores the weights; None for floats."""
        return None if self.scheme == FLOAT else weight_quantizer(self.scheme, 1).codec

    @property
    def error(self) -> float:
        """What each weight may add to the task's distance, for the fit for bits; else 0."""
        return _error_of(self.scheme)

    def stored_bytes(self, rows: int, length: int, has_bias: bool) -> int:
        """The size in a file: the codes, each row's scales and its bias; or else the floats."""
        if self.scheme == FLOAT:
            return 4 * rows * length
        quantizer = weight_quantizer(self.scheme, 1)
        floats = 1 + quantizer.has_two_scales + has_bias
        return quantizer.codec.size(rows, length) + 4 * rows * floats


@lru_cache(maxsize=64)
def _error_of(scheme: str) -> float:
    quantizer = weight_quantizer(scheme, 1) if scheme.partition(":")[0] == CODED else None
    return quantizer.error if isinstance(quantizer, CodedWeights) else 0
