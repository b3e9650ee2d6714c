"""Export to C: write a source and its header, and validate them."""

import re
from pathlib import Path

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.lowering import lower
from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.options import Option
from quantize_tool.support.seals import write_sealed
from quantize_tool.targets.c import validation as compiled
from quantize_tool.targets.c.interface import header_of
from quantize_tool.targets.c.validation import SourceValidation
from quantize_tool.targets.c.writing import CSource, to_c
from quantize_tool.validation.samples import single_rows

#: What C leaves undefined in an #include, trigraphs, and the bytes of a name that is no UTF-8.
_NOT_INCLUDABLE = re.compile(r"""["'\\\x00-\x1f\x7f\ud800-\udfff]|\?\?""")


def check_name(path: Path) -> None:
    """Fail if a C source cannot have this name."""
    if path.suffix != ".c":
        raise InputError(
            f"With {Option('target', 'c')}, the output {path} must be a name that ends in .c."
        )
    if _NOT_INCLUDABLE.search(path.name):
        raise InputError(
            f"C cannot include a header named after {path.name!r}. Choose a name without quotes, "
            "backslashes, control characters or '??'."
        )


def generate(model: QuantizedModel, feed: Feed, path: Path, header: str | None = None) -> CSource:
    """The model must be on the CPU and in eval mode. Nothing is written."""
    names = model.quantization.interface.output_names
    sample = single_rows(model, feed, 1)[0]
    return to_c(lower(model), sample, names, path, model.quantization.metadata, header)


def export_source(
    model: QuantizedModel, feed: Feed, path: Path, allowance: int | None, header: str | None
) -> SourceValidation:
    """Write into a private folder. Constants of more than `allowance` bytes are an error."""
    code = generate(model, feed, path, header)
    if allowance is not None and code.flash_bytes > allowance:
        raise QuantizeError(
            f"The source's constants would take {code.flash_bytes:,} bytes, where "
            f"{Option('max_size')} allows {allowance:,}. Ask for a little less."
        )
    write_sealed(path, code.source)
    write_sealed(header_of(path), code.header)
    return _validate(code, model, feed, path)


def validate_source(model: QuantizedModel, feed: Feed, path: Path) -> SourceValidation:
    """Compile and run a source that is there already. The sizes are those of a new export."""
    for file in (path, header_of(path) if path.is_file() else path):
        if not file.is_file():
            raise InputError(f"{file} does not exist. Keep a C source and its header together.")
        if b"/* Written by quantize-tool." not in file.read_bytes():
            raise InputError(f"{file} was not written by quantize-tool. Give one that it exported.")
    if compiled.find_compiler() is None:
        raise InputError(
            f"Validating {path} takes a C compiler that builds programs for this machine. "
            "Install gcc or clang, or name one in CC."
        )
    return _validate(generate(model, feed, path), model, feed, path)


def _validate(code: CSource, model: QuantizedModel, feed: Feed, path: Path) -> SourceValidation:
    return compiled.validate_source(
        path, code.interface, model, feed, flash_bytes=code.flash_bytes, ram_bytes=code.ram_bytes
    )
