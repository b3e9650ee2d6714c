"""The steps of an export for `c`: write a source and its header, and validate them."""

import re
from dataclasses import replace
from pathlib import Path

from quantize_tool.capture.signature import Feed
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.lowering.lowering import lower
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option
from quantize_tool.support.seals import write_sealed
from quantize_tool.targets.adjusting import adjusted
from quantize_tool.targets.c.interface import header_of
from quantize_tool.targets.c.validation import find_compiler, validate_source
from quantize_tool.targets.c.writing import CSource, to_c
from quantize_tool.targets.exact_sums import with_exact_sums
from quantize_tool.targets.packing import FIXED, repacked
from quantize_tool.targets.portable import target as portable
from quantize_tool.targets.target import Draft, Target
from quantize_tool.validation.checks import SourceValidation, Validation
from quantize_tool.validation.samples import single_rows

#: What C leaves undefined in an #include, trigraphs, and the bytes of a name that is no UTF-8.
_NOT_INCLUDABLE = re.compile(r"""["'\\\x00-\x1f\x7f\ud800-\udfff]|\?\?""")


class _CTarget(Target):
    def check_name(self, path: Path) -> None:
        if path.suffix != ".c":
            raise InputError(
                f"With {Option('target', 'c')}, the output {path} must be a name that ends in .c."
            )
        if _NOT_INCLUDABLE.search(path.name):
            raise InputError(
                f"C cannot include a header named after {path.name!r}. Choose a name without "
                "quotes, backslashes, control characters or '??'."
            )

    def export(self, model: QuantizedModel, feed: Feed, draft: Draft) -> SourceValidation:
        model, notes = adjusted(model, [with_exact_sums])
        model, more = self.in_packing(model)
        code = generate(model, feed, draft)
        draft.check_size("The source's constants", code.flash_bytes)
        write_sealed(draft.path, code.source)
        write_sealed(header_of(draft.path), code.header)
        validation = validate_source(draft.path, code, model, feed)
        return replace(validation, notes=(*notes, *more, *validation.notes))

    def validate(self, model: QuantizedModel, feed: Feed, path: Path) -> SourceValidation:
        """The result's sizes are those of a new export."""
        for file in (path, header_of(path) if path.is_file() else path):
            if not file.is_file():
                raise InputError(f"{file} does not exist. Keep a C source and its header together.")
            if b"/* Written by quantize-tool." not in file.read_bytes():
                raise InputError(
                    f"{file} was not written by quantize-tool. Give one that it exported."
                )
        if find_compiler() is None:
            raise InputError(
                f"Validating {path} takes a C compiler that builds programs for this machine. "
                "Install gcc or clang, or name one in CC."
            )
        model = adjusted(model, [with_exact_sums])[0]
        return validate_source(path, generate(model, feed, Draft(path)), model, feed)

    def size(self, path: Path, validation: Validation) -> int:
        assert isinstance(validation, SourceValidation)
        return validation.flash_bytes

    def trial_size(self, model: QuantizedModel, feed: Feed, draft: Draft, validates: bool) -> int:
        return (self.export if validates else generate)(model, feed, draft).flash_bytes

    def write_to_measure(self, model: QuantizedModel, feed: Feed, draft: Draft) -> None:
        portable.TARGET.write_to_measure(model, feed, draft)


def generate(model: QuantizedModel, feed: Feed, draft: Draft) -> CSource:
    """The source's text and sizes. Nothing is written."""
    names, facts = model.quantization.interface.output_names, model.quantization.metadata
    sample, lowered = single_rows(model, feed, 1)[0], lower(repacked(model, FIXED)[0])
    return to_c(lowered, sample, names, draft.path, facts, draft.companion, draft.translator)


TARGET = _CTarget(
    "c",
    ".c",
    arithmetic=Arithmetic.LEVELS,
    is_source=True,
    is_for_a_runtime=False,
    labels_exports=False,
)
