"""A saved sentence encoder in transformers.js in Chromium, against the same file in Python.

python -m benchmarks.browser.encoder FOLDER SENTENCES.txt

FOLDER is from --save-pretrained, for an encoder that takes the mean of its tokens. The text file
has one sentence a line.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from benchmarks.browser import chromium

BATCH_SIZE = 8


def python_vectors(folder: Path, batches: list[list[str]]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(settings["pad_token"]))
    tokenizer.enable_truncation(settings["model_max_length"])
    session = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    vectors = []
    for rows in map(tokenizer.encode_batch, batches):
        feed = {
            x.name: np.array([getattr(row, fields[x.name]) for row in rows])
            for x in session.get_inputs()
        }
        vectors += list(session.run(["sentence_embedding"], feed)[0])
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--count", type=int, default=200, help="how many of the first sentences")
    arguments = parser.parse_args()
    lines = arguments.sentences.read_text("utf-8-sig").splitlines()
    sentences = list(filter(str.strip, lines))[: arguments.count]
    batches = [sentences[at : at + BATCH_SIZE] for at in range(0, len(sentences), BATCH_SIZE)]
    site = {"model": arguments.folder, **chromium.transformers_js()}
    found = chromium.run_module(Path(__file__).with_suffix(".mjs"), batches, site)
    cosines = (python_vectors(arguments.folder, batches) * found["vectors"]).sum(1)
    sizes = {file: file.stat().st_size for file in arguments.folder.rglob("*") if file.is_file()}
    print(f"The folder takes {sum(sizes.values()) / 1e6:.2f} MB, and its ONNX file", end=" ")
    print(f"{sizes[arguments.folder / 'onnx' / 'model.onnx'] / 1e6:.2f} MB.")
    print(f"transformers.js {found['version']} against Python, on {len(sentences)} sentences:")
    print(f"the lowest cosine is {cosines.min():.7f}, and the mean {cosines.mean():.7f}.")


if __name__ == "__main__":
    main()
