"""Tokens a second of a saved language model, against onnxruntime and llama.cpp, as Markdown.

python -m benchmarks.generation.speed FOLDER PEERS --llama LLAMA_BENCH MODEL.gguf

It writes onnxruntime's files into PEERS, unless they are there. By default they are made from our
own graph in float, so they too merge layers and repeat no keys. Build llama.cpp for the processor,
and make the GGUF file with its convert_hf_to_gguf.py and llama-quantize. Use a quiet machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime

from benchmarks.generation.speed_peers import llama_seconds, write_peers
from benchmarks.speed import processor
from quantize_tool.runtime.bench_steps import Trial
from quantize_tool.runtime.steps import MODEL_FILE, Steps, open_step_files
from quantize_tool.runtime.timing import SPIN_SECONDS

#: Gives the seconds of a prompt, and of the tokens after it.
Timer = Callable[[], tuple[float, float]]


def warm_seconds(trial: Trial, steps: Steps) -> tuple[float, float]:
    """After a prompt and a token that are not timed, as in llama-bench."""
    Trial({}, 1, trial.first, 1).seconds(steps)
    return trial.seconds(steps)


def timers(arguments: argparse.Namespace, threads: int) -> dict[str, Timer]:
    """By title."""
    ours, trial = arguments.folder / MODEL_FILE, Trial({}, 1, arguments.tokens, arguments.tokens)
    files = {"Ours, with the library": (ours, True), "Ours, without it": (ours, False)}
    for title, path in write_peers(arguments.float or ours, arguments.peers).items():
        files[f"onnxruntime's {title}"] = path, False
    found: dict[str, Timer] = {
        title: partial(warm_seconds, trial, open_step_files([path], threads, kernels))
        for title, (path, kernels) in files.items()
    }
    for flash in ("on", "off") if arguments.llama else ():
        timer = partial(llama_seconds, *arguments.llama, threads, flash, arguments.tokens)
        found[f"llama.cpp, flash attention {flash}"] = timer
    return found


def report(arguments: argparse.Namespace, threads: int) -> None:
    cases = timers(arguments, threads)
    samples: dict[str, list[tuple[float, float]]] = {title: [] for title in cases}
    for _ in range(arguments.rounds):
        for title, timer in cases.items():
            time.sleep(SPIN_SECONDS)
            samples[title].append(timer())
    for title, times in samples.items():
        prompt, decoding = (
            [arguments.tokens / x for x in part] for part in zip(*times, strict=True)
        )
        print(
            f"| {title} | {threads} "
            f"| {statistics.median(prompt):.0f} | {statistics.median(decoding):.0f} "
            f"| {min(decoding):.0f} to {max(decoding):.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--float", type=Path, help="a float file to make the peers from")
    parser.add_argument("--llama", type=Path, nargs=2, metavar=("LLAMA_BENCH", "GGUF"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=128, help="in the prompt, and after it")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{processor()}, onnxruntime {onnxruntime.__version__}. Medians of tokens a second.\n")
    print("| | Threads | Prompt | Decoding | Its range |\n" + "| --- " * 5 + "|")
    for threads in arguments.threads:
        report(arguments, threads)


if __name__ == "__main__":
    main()
