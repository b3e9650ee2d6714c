"""Compile the kernel library into the package. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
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


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithLibrary(Distribution):
    """Also where the library is built beforehand, and comes as package data."""

    def has_ext_modules(self) -> bool:
        return True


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
setup(
    # MSVC lacks the kernels' vector types. On Windows, CMake and MinGW build the library first.
    ext_modules=[] if sys.platform == "win32" else [library],
    distclass=WithLibrary,
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
