"""CIFAR-10, one epoch: python -m benchmarks.accuracy.cifar IMAGES WEIGHTS RESULTS CASE...

IMAGES holds train/ and test/, with a folder for each class. WEIGHTS is a trained ResNet-32.
"""

import argparse
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torchvision import datasets, transforms

from benchmarks.accuracy import cifar_resnet
from benchmarks.accuracy.fashion import SEEDS, labelled, report, report_peer
from benchmarks.accuracy.runs import convert

VALIDATION_ROWS = 1000
PEER_RATES = (3e-4, 1e-3, 3e-3)
NORMALISE = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)


def write_splits(images: Path, folder: Path) -> None:
    for name in ("train", "test") if not (folder / "test.npz").exists() else ():
        x, y = map(np.stack, zip(*datasets.ImageFolder(images / name, NORMALISE), strict=True))
        order = np.random.default_rng(0).permutation(len(x))
        if name == "train":
            held, order = order[:VALIDATION_ROWS], order[VALIDATION_ROWS:]
            np.savez(folder / "val.npz", x=x[held], y=y[held])
        np.savez(folder / f"{name}.npz", x=x[order], y=y[order])


def brevitas(weights: Path, folder: Path) -> None:
    """It mirrors images as we do."""
    from benchmarks.accuracy import peers

    model = cifar_resnet.ResNet32().eval()
    model.load_state_dict(safetensors.torch.load_file(weights))

    def tune(x: Tensor, y: Tensor, rate: float, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        x = x.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1))
        return peers.tune(peers.with_brevitas(model, "ternary"), x, y, 1, rate, seed)

    report_peer("brevitas", model, tune, PEER_RATES, folder, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "weights", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="+", choices=["ttq", "brevitas"])
    options = parser.parse_args()
    folder = options.results
    folder.mkdir(parents=True, exist_ok=True)
    write_splits(options.images, folder)
    if "ttq" in options.cases:
        flags = [options.weights, "--model", f"{cifar_resnet.__file__}:ResNet32", *labelled(folder)]
        flags += ["--eval-data", folder / "test.npz", "--scheme", "ttq", "--epochs", 1]
        report("ttq", [convert(folder, f"ttq.{seed}", [*flags, "--seed", seed]) for seed in SEEDS])
    if "brevitas" in options.cases:
        brevitas(options.weights, folder)


if __name__ == "__main__":
    main()
