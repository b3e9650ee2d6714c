"""A decoder's weights in onnxruntime's own formats, and timing of llama.cpp."""

import json
import logging
import subprocess
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.speed_peers import write_once
from quantize_tool.runtime.int8_peer import simplified, sums_overflow

#: 32 is Q4_0's block, and 128 is onnxruntime's default.
BLOCKS = (32, 128)


def write_peers(decoder: Path, folder: Path) -> dict[str, Path]:
    """By title. `decoder` is a float file with a cache, or one of ours."""
    logging.disable(logging.WARNING)  # The tools have a line for each node.
    folder.mkdir(parents=True, exist_ok=True)
    source, peers = folder / "float.onnx", {}

    def write_int8(path: Path) -> None:
        options = {"per_channel": True, "reduce_range": sums_overflow()}
        quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gather"], **options)

    write_once(source, lambda path: onnx.save(simplified(decoder, path), path))
    write_once(peers.setdefault("dynamic int8", folder / "int8.onnx"), write_int8)
    for block in BLOCKS:

        def write_4_bits(path: Path, block: int = block) -> None:
            tool = MatMulNBitsQuantizer(str(source), 4, block, is_symmetric=True, accuracy_level=4)
            tool.process()
            tool.model.save_model_to_file(str(path))

        path = peers[f"MatMulNBits, blocks of {block}"] = folder / f"4-bit-{block}.onnx"
        write_once(path, write_4_bits)
    return peers


def llama_seconds(
    program: Path, model: Path, threads: int, flash_attention: str, tokens: int
) -> tuple[float, float]:
    """For a prompt, and for as many single tokens after it. llama-bench warms up by itself."""

    def seconds(prompt: int, decoded: int, depth: int) -> float:
        options = {"m": model, "t": threads, "fa": flash_attention, "r": 1, "o": "json"}
        # With no device, prompts take ggml's own kernels and not the slower BLAS.
        options |= {"p": prompt, "n": decoded, "d": depth, "dev": "none"}
        words = [word for key, value in options.items() for word in (f"-{key}", str(value))]
        done = subprocess.run([program, *words], capture_output=True, check=True)
        return float(json.loads(done.stdout)[0]["avg_ns"]) / 1e9

    return seconds(tokens, 0, 0), seconds(0, tokens, tokens)
