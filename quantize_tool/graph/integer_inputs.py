"""Which layers get which quantized input, so that a whole network runs in integers."""

from quantize_tool.capture.capture import Capture
from quantize_tool.capture.nodes import arguments
from quantize_tool.capture.site import Site
from quantize_tool.capture.site_finding import find_calls
from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.whole_levels import SAFE_LEVEL
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import CODED, FLOAT, INT8, weight_quantizer

INT6 = "int6"
_LEVELS = (INT8, INT6, "ternary", "binary", "step")
#: A narrower first Linear costs little, and tends to read a table whose columns share no scale.
_WIDE_INPUT = 256
# What the kernels' Winograd takes.
_LARGEST_CODE = 14
_CHANNELS = range(32, 1025, 16)


def largest_code(site: Site, config: LayerConfig) -> int:
    """That of a layer of up to 8 bits. On 8-bit inputs it suits the fast int8 kernels."""
    is_depthwise = site.kind == "conv" and site.shape[1] == 1 and not site.is_first
    return SAFE_LEVEL if config.activations == INT8 and not is_depthwise else CODECS[CODED].top


def eight_bit_input(site: Site, activations: str) -> str:
    """The input of the first layer, or of one kept at 8 bits, given the model's `activations`."""
    if activations.partition(":")[0] not in _LEVELS or not site.input_layouts:
        return FLOAT
    is_image = site.kind == "conv" and len(site.shape) == 4
    is_wide = site.kind == "linear" and site.size // site.channels >= _WIDE_INPUT
    return INT8 if not site.is_first or is_image or is_wide else FLOAT


def six_bits_where_faster(site: Site, captured: Capture, scheme: str, activations: str) -> str:
    """`activations`, but int8 in place of an int6 that Winograd could not use."""
    if activations != INT6:
        return activations
    is_small = (
        weight_quantizer(scheme, 1).codec.top <= _LARGEST_CODE or LayerConfig(scheme).error > 0
    )
    return INT6 if is_small and suits_winograd(site, captured) else INT8


def suits_winograd(site: Site, captured: Capture) -> bool:
    if site.shape[2:] != (3, 3) or site.kind != "conv" or site.shape[1] not in _CHANNELS:
        return False
    calls = find_calls(captured.evaluation.trace, {site.parameter: site.size})
    spacings = (
        {*named["stride"], *named["dilation"], named["groups"]}
        for named in (arguments(call.node) for call in calls)
    )
    return all(spacing == {1} for spacing in spacings)
