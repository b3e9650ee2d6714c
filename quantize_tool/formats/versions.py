"""The versions of the ONNX format, and the node types under which a kernel library takes them.

Registering a type for every variant of a layer would cost each session some 15 MB. So from version
2 on the library registers a few numbered slots, and a file gives each of its variants one.
"""

import re

from quantize_tool.formats.codecs import CODECS

#: The first version in which layers pass levels to each other.
LEVELS_VERSION = 2
#: The first with merged layers, and with nodes for attention and LayerNorm.
TRANSFORMER_VERSION = 2
#: The first in which a layer's scales and bias may have 16 bits.
HALF_FLOATS_VERSION = 3
#: The first with nodes on bytes.
BYTES_VERSION = 3
#: The first with the nodes of a decoder, and with merged layers of unequal sizes.
DECODER_VERSION = 3
#: The newest that the kernel library runs, and its slots for each signature. See ort_node.cpp.
KERNEL_VERSION, KERNEL_SLOTS = 3, 24


def newest_version() -> int:
    """The newest that this release reads and writes."""
    return max(LEVELS_VERSION, TRANSFORMER_VERSION, *(codec.version for codec in CODECS.values()))


def slot_name(signature: str, version: int, number: int) -> str:
    """The type of a node in a slot.

    Each version has its own slots, since a library refuses a node that it has claimed and cannot
    read, and leaves one that it has not claimed to its function.
    """
    return f"{signature}{number}" if version == 2 else f"{signature}V{version}_{number}"


def is_past_the_slots(op_type: str) -> bool:
    """Whether a node of this type has a slot's name, but a number that no library registers."""
    slot = re.fullmatch(r"(?:Floats|Levels|Bytes)To\w*?(\d+)", op_type)
    return slot is not None and int(slot[1]) >= KERNEL_SLOTS
