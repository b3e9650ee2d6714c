"""Write Fashion-MNIST as the .npz files that the samples and benchmarks read.

python -m sample_models.fashion_mnist OUT                 the slice kept in this folder
python -m sample_models.fashion_mnist OUT --idx FOLDER    the whole set, from its IDX files
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SLICE = Path(__file__).with_name("fashion_mnist_slice.npz")
MEAN, STD = 0.286, 0.353
VALIDATION_ROWS = 5000

Split = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def read_idx(folder: Path, prefix: str) -> Split:
    def payload(name: str, header_bytes: int) -> NDArray[np.uint8]:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return payload("images-idx3", 16).reshape(-1, 28, 28), payload("labels-idx1", 8)


def whole_set(folder: Path) -> dict[str, Split]:
    """The last training rows are held out, so that tuning never looks at the test rows."""
    images, labels = read_idx(folder, "train")
    return {
        "train": (images[:-VALIDATION_ROWS], labels[:-VALIDATION_ROWS]),
        "val": (images[-VALIDATION_ROWS:], labels[-VALIDATION_ROWS:]),
        "test": read_idx(folder, "t10k"),
    }


def bundled_slice() -> dict[str, Split]:
    with np.load(SLICE) as arrays:
        return {name: (arrays[f"{name}_x"], arrays[f"{name}_y"]) for name in ("train", "test")}


def write_splits(splits: dict[str, Split], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (images, labels) in splits.items():
        normalised = (images[:, None].astype(np.float32) / 255 - MEAN) / STD
        np.savez(folder / f"{name}.npz", x=normalised, y=labels.astype(np.int64))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--idx", type=Path, help="folder of the four gzipped IDX files")
    options = parser.parse_args()
    write_splits(whole_set(options.idx) if options.idx else bundled_slice(), options.out)
