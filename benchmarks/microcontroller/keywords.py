"""A small keyword model on the Free Spoken Digit Dataset, as C on an emulated Cortex-M4.

python -m benchmarks.microcontroller.keywords DIGITS RESULTS [--seeds 3] [--held-out]

DIGITS holds train/ and test/, each with a folder of 8 kHz recordings for each digit. --held-out
leaves test/ alone, and scores on every fifth training recording: use it to choose settings.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import quantize_tool as qt
from benchmarks import keywords
from benchmarks.accuracy.runs import print_row
from benchmarks.microcontroller import cortex_m4


class SmallKeywords(keywords.Keywords):
    def __init__(self) -> None:
        super().__init__(widths=(32, 64, 64, 96))


class OnFeatures(SmallKeywords):
    """What the microcontroller runs: log-mel features in, ten logits out."""

    def forward(self, features: Tensor) -> Tensor:
        return self.classify(features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--scheme", default="twn")
    parser.add_argument("--activations", default="int8")
    options = parser.parse_args()
    clips, digits = keywords.recordings(options.digits / "train")
    if options.held_out:
        is_held = torch.arange(len(clips)) % 5 == 0
        fitted, scored = ((clips[rows], digits[rows]) for rows in (~is_held, is_held))
    else:
        fitted, scored = (clips, digits), keywords.recordings(options.digits / "test")
    print_row(
        "Seed", "Float", "Cortex-M4", "Flash", "Code", "RAM", "Arena", "Stack", "Instructions"
    )
    for seed in range(options.seeds):
        folder = options.results / f"{'held-out' if options.held_out else 'test'}{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        weights, model = folder / "float.pt", OnFeatures().eval()
        if not weights.exists():
            torch.save(keywords.train(SmallKeywords, *fitted, seed).state_dict(), weights)
        model.load_state_dict(torch.load(weights))
        qt.quantize(
            model,
            (model.features(fitted[0]), fitted[1]),
            options.scheme,
            activations=options.activations,
            target="c",
            output=folder / "net.c",
            seed=seed,
        )
        features, labels = model.features(scored[0]), scored[1].numpy()
        run = cortex_m4.run(folder, features.numpy())
        scores = (model(features).detach().numpy(), run.outputs)
        sizes = run.flash, run.code, run.ram, run.variables, run.stack, round(run.instructions, -3)
        print_row(
            seed,
            *(f"{100 * np.mean(score.argmax(1) == labels):.2f}" for score in scores),
            *(f"{size:,.0f}" for size in sizes),
        )


if __name__ == "__main__":
    main()
