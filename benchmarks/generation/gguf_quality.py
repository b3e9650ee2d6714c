"""The KL divergence of GGUF files from their float model, measured as that of our folders is.

python -m benchmarks.generation.gguf_quality MODEL TEXTS FILE.gguf...

TEXTS has a text a line. The weights are expanded and run in PyTorch, so the files are not charged
for llama.cpp's rounding of activations.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.accuracy.runs import print_row
from quantize_tool.tasks.losses import divergences


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    load = AutoModelForCausalLM.from_pretrained
    exact = load(options.model, dtype=torch.float32)
    peers = {f: load(f.parent, gguf_file=f.name, dtype=torch.float32) for f in options.files}
    found: dict[Path, list[torch.Tensor]] = {file: [] for file in peers}
    for text in options.texts.read_text(encoding="utf-8").splitlines():
        tokens = tokenizer(text.strip(), return_tensors="pt").input_ids
        expected = exact(tokens).logits
        for file, peer in peers.items():
            found[file].append(divergences(peer(tokens).logits, expected)[0])
    for file, parts in found.items():
        print_row(file.name, f"{file.stat().st_size:,} bytes", f"KL {torch.cat(parts).mean():.3f}")


if __name__ == "__main__":
    main()
