"""Print the header of a C source."""

import json
from collections.abc import Mapping
from typing import Any

from quantize_tool.targets.c.interface import CInterface, Port
from quantize_tool.targets.c.names import comment_text, string_literal

#: The first line of both files.
BANNER = "/* Written by quantize-tool. Exporting again replaces this file, unless you edit it. */"


def signature(interface: CInterface) -> str:
    inputs = [f"const {port.element} *{port.parameter}" for port in interface.inputs]
    outputs = [f"{port.element} *{port.parameter}" for port in interface.outputs]
    return f"void {interface.function}({', '.join(inputs + outputs)})"


def _port(macro: str, port: Port) -> str:
    name, numbers = (
        f"{macro}_{port.parameter.upper()}",
        "" if port.holds_floats else ", whole numbers",
    )
    return f"""\
/* {port.parameter}: the model's '{comment_text(port.name)}'{numbers} */
#define {name}_SHAPE {{{", ".join(map(str, port.shape or (1,)))}}}
#define {name}_SIZE {port.size}"""


def print_header(
    interface: CInterface, prefix: str, flash: int, ram: int, metadata: Mapping[str, Any]
) -> str:
    macro = prefix.upper()
    facts = [_port(macro, port) for port in (*interface.inputs, *interface.outputs)]
    facts += [
        f"/* The input's {key} settings: {comment_text(json.dumps(metadata[key]))} */"
        for key in ("preprocessing", "audio")
        if metadata.get(key)
    ]
    if names := metadata.get("class_names"):
        literals = "".join(f"  {string_literal(str(name))}, \\\n" for name in names)
        facts.append(f"#define {macro}_CLASS_NAMES {{ \\\n{literals}}}")
    described = "\n\n".join(facts)
    return f"""\
{BANNER}

#ifndef {macro}_H_INCLUDED
#define {macro}_H_INCLUDED

#include <stdint.h>

{described}

/* The static memory that activations share, and the constants on a 32-bit processor. */
#define {macro}_ARENA_BYTES {ram}
#define {macro}_CONSTANT_BYTES {flash}

#ifdef __cplusplus
extern "C" {{
#endif

/* Run one sample. The arrays are in row-major order, and no output may overlap another array.
 * All calls use the one arena, so they must not run at the same time. */
{signature(interface)};

#ifdef __cplusplus
}}
#endif

#endif
"""
