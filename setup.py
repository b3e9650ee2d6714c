"""Compile the kernel library into the package. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("quantize_tool/runtime/kernels")
# The same as in the kernels' CMakeLists.txt, which says what each is for.
COMPILE_OPTIONS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
]
LINK_OPTIONS = ["-Wl,-z,nodelete"] if sys.platform == "linux" else []


class BuildPlainLibrary(build_ext):
    """onnxruntime loads the library, not Python, so it has no ABI tag and no `PyInit_`."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []


def kernel_files(pattern: str) -> list[str]:
    """Not recursive, so as to miss what a CMake build folder in the tree holds."""
    return sorted(
        path.as_posix() for at in (KERNELS, KERNELS / "simd") for path in at.glob(pattern)
    )


library = Extension(
    "quantize_tool.runtime.libquantize_tool",
    sources=kernel_files("*.cpp"),
    depends=kernel_files("*.h"),
    language="c++",
    extra_compile_args=COMPILE_OPTIONS,
    extra_link_args=LINK_OPTIONS,
    # Without a compiler the install goes on, and files run through standard operators.
    optional=True,
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildPlainLibrary})
