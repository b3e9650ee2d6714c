"""Find the compiled kernel library."""

from pathlib import Path

from quantize_tool.support.errors import QuantizeError

MISSING = (
    "The kernel library was not built, so files run through standard operators at float speed. "
    "Install quantize-tool from a wheel, or install GCC or Clang and then reinstall it."
)


def find_library() -> Path | None:
    folder = Path(__file__).parent
    names = ["libquantize_tool.so", "libquantize_tool.dylib", "quantize_tool.dll"]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def library_path() -> str:
    """The file to pass to onnxruntime's `RegisterCustomOpsLibrary`, in any language."""
    library = find_library()
    if library is None:
        raise QuantizeError(MISSING)
    return str(library)
