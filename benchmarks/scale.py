"""Time and peak memory of `convert --plain-rounding` on ever larger GPT-2s, as Markdown.

python benchmarks/scale.py [1x] [3x] [10x]    # needs the hubs extra; 10x needs 16 GB of disk
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PRETRAINED = "hf:openai-community/gpt2"
#: Layers and width. The first is the pretrained model, and the others have random weights.
SIZES = {"1x": None, "3x": (24, 1024), "10x": (38, 1600)}
HEADINGS = (
    "Model",
    "Float file",
    "Packed file",
    "CPU time",
    "Wall time",
    "Peak memory",
)


def save_random_model(folder: Path, layers: int, width: int) -> None:
    import transformers

    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def model_for(size: str, folder: Path) -> str:
    if (shape := SIZES[size]) is None:
        return PRETRAINED
    # In a process of its own, which gives its memory back before the measurement starts.
    builder = multiprocessing.Process(target=save_random_model, args=(folder / "model", *shape))
    builder.start()
    builder.join()
    if builder.exitcode:
        sys.exit(f"Could not build the {size} model.")
    return str(folder / "model")


def measure(size: str, folder: Path) -> list[str]:
    command = [sys.executable, "-m", "quantize_tool", "convert", model_for(size, folder)]
    command += ["--scheme", "ttq", "--plain-rounding", "--json", "-o", str(folder / "out.onnx")]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"The {size} conversion failed.")
        output.seek(0)
        outcome = json.load(output)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        size,
        f"{outcome['float_bytes'] / 1e9:.2f} GB",
        f"{outcome['quantized_bytes'] / 1e6:.0f} MB",
        f"{usage.ru_utime + usage.ru_stime:.0f} s",
        f"{seconds:.0f} s",
        f"{peak / 1e9:.2f} GB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", help=f"Some of {', '.join(SIZES)}; by default all.")
    sizes = parser.parse_args().sizes or list(SIZES)
    if unknown := set(sizes) - set(SIZES):
        parser.error(f"Unknown size {min(unknown)}. Choose from {', '.join(SIZES)}.")
    print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}", flush=True)
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(size, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
