"""A process in which every library sees a processor with AVX2 and nothing later."""

import ctypes
import multiprocessing
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def avx2_process() -> Iterator[Executor | None]:
    """None where there can be none. It takes Linux on x86-64, `cc`, and a CPUID that can trap."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("cc"):
        yield None
        return
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        library, source = f"{folder}/avx2_only.so", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        with mock.patch.dict(os.environ, LD_PRELOAD=library):  # The first task starts it.
            is_limited = process.submit(_sees_only_avx2, library).result()
        yield process if is_limited else None


def _sees_only_avx2(library: str) -> bool:
    return bool(ctypes.CDLL(library).sees_only_avx2())
