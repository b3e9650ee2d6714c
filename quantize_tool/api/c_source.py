"""Export with `--target c`: write a source and its header, validate them, and keep both or none."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.lowering import lower
from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.files import check_writable, replacing
from quantize_tool.targets.c.header import BANNER
from quantize_tool.targets.c.writing import CSource, to_c
from quantize_tool.targets.c.writing import header_of as header_of
from quantize_tool.validation import compiled
from quantize_tool.validation.compiled import SourceValidation
from quantize_tool.validation.samples import single_rows

#: What C leaves undefined in an #include, trigraphs, and the bytes of a name that is no UTF-8.
_NOT_INCLUDABLE = re.compile(r"""["'\\\x00-\x1f\x7f\ud800-\udfff]|\?\?""")


def check_path(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail now if the source or its header cannot or must not be written."""
    if path.suffix != ".c":
        raise InputError(f"With --target c, the output {path} must be a name that ends in .c.")
    if _NOT_INCLUDABLE.search(path.name):
        raise InputError(
            f"C cannot include a header named after {path.name!r}. Choose a name without quotes, "
            "backslashes, control characters or '??'."
        )
    inputs = list(inputs)
    for file in (path, header_of(path)):
        check_writable(file, inputs)
        if file.exists() and file.stat().st_size and not _is_ours(file):
            raise InputError(
                f"The export would replace {file}, which quantize-tool did not write. Move that "
                "file, or choose another name with -o."
            )


def _is_ours(path: Path) -> bool:
    return BANNER.encode() in path.read_bytes()


def generate(model: QuantizedModel, feed: Feed, path: Path) -> CSource:
    """The model must be on the CPU and in eval mode. Nothing is written."""
    names = model.quantization.capture.evaluation.output_names
    sample = single_rows(model, feed, 1)[0]
    return to_c(lower(model), sample, names, path, model.quantization.metadata)


def export_source(
    model: QuantizedModel, feed: Feed, path: Path, allowance: int | None = None
) -> SourceValidation:
    """A source whose constants take more than `allowance` bytes is not kept."""
    check_path(path)
    code = generate(model, feed, path)
    if allowance is not None and code.flash_bytes > allowance:
        raise QuantizeError(
            f"The source's constants would take {code.flash_bytes:,} bytes, where --max-size "
            f"allows {allowance:,}. Ask for a little less."
        )
    with tempfile.TemporaryDirectory() as folder:
        _write(code, trial := Path(folder, path.name), header_of(trial))
        validation = _validate(code, model, feed, trial)
    with replacing(path) as draft:
        _write(code, draft, draft.with_name(header_of(path).name))
    return validation


def validate_source(model: QuantizedModel, feed: Feed, path: Path) -> SourceValidation:
    """Compile and run a source that is there already. The sizes are those of a new export."""
    for file in (path, header_of(path)):
        if not file.is_file():
            raise InputError(f"{file} does not exist. Keep a C source and its header together.")
        if not _is_ours(file):
            raise InputError(f"{file} was not written by quantize-tool. Give one that it exported.")
    if compiled.find_compiler() is None:
        raise InputError(
            f"Validating {path} takes a C compiler that builds programs for this machine. "
            "Install gcc or clang, or name one in CC."
        )
    return _validate(generate(model, feed, path), model, feed, path)


def _write(code: CSource, source: Path, header: Path) -> None:
    source.write_text(code.source, "utf-8")
    header.write_text(code.header, "utf-8")


def _validate(code: CSource, model: QuantizedModel, feed: Feed, path: Path) -> SourceValidation:
    return compiled.validate_source(
        path, code.interface, model, feed, flash_bytes=code.flash_bytes, ram_bytes=code.ram_bytes
    )
