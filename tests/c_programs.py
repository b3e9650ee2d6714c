"""Build generated C as strictly as the manual promises, and run it."""

import dataclasses

from quantize_tool.targets.c.validation import CompiledSource

WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
WARNINGS += ["-Wconversion", "-Wshadow", "-Wdouble-promotion"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def built(code, path, flags=SANITIZERS):
    """`code` is a CSource for `path`. The program gives the outputs alone."""
    path.write_text(code.source)
    path.with_suffix(".h").write_text(code.header)
    interface = dataclasses.replace(code.interface, observations=())
    return CompiledSource(path, interface, ["cc", *WARNINGS, *flags], path.parent)
