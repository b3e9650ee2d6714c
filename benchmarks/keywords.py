"""A keyword model on the Free Spoken Digit Dataset, quantized straight from its WAV folders.

python -m benchmarks.keywords DIGITS RESULTS [--seeds 3] [--max-size 10x]

DIGITS holds train/ and test/, each with a folder of 8 kHz recordings for each digit.
"""

import argparse
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.accuracy.runs import convert, print_row

RATE = SAMPLES = 8000
_WINDOW, _HOP, _BANDS = 256, 128, 32
_EPOCHS, _BATCH = 30, 32


def mel_filters() -> Tensor:
    """Triangles of shape [bands, frequencies], evenly spaced on the mel scale."""
    mels = 2595 * torch.log10(1 + torch.linspace(0, RATE / 2, _WINDOW // 2 + 1) / 700)
    spacing = mels[-1] / (_BANDS + 1)
    centres = spacing * torch.arange(1, _BANDS + 1)
    return (1 - (mels - centres[:, None]).abs() / spacing).clamp(min=0)


def unit(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv1d(inputs, outputs, 5, stride, 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU())


class Keywords(nn.Module):
    """One second of sound in, ten logits out: log-mel features, then convolutions over time."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 128, 192, 192)) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(_WINDOW))
        self.register_buffer("filters", mel_filters())
        self.norm = nn.BatchNorm1d(_BANDS)
        self.body = nn.Sequential(*map(unit, (_BANDS, *widths), widths, (1, 2, 1, 2, 1)))
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, waveform: Tensor) -> Tensor:
        return self.classify(self.features(waveform))

    def features(self, waveform: Tensor) -> Tensor:
        spectrum = torch.stft(waveform, _WINDOW, _HOP, window=self.window, return_complex=True)
        return (self.filters @ spectrum.abs().square() + 1e-4).log()

    def classify(self, features: Tensor) -> Tensor:
        return self.head(self.body(self.norm(features)).amax(2))


def recordings(folder: Path) -> tuple[Tensor, Tensor]:
    files = sorted(folder.glob("*/*.wav"))
    clips = [torch.from_numpy(soundfile.read(file, SAMPLES, dtype="float32")[0]) for file in files]
    padded = [F.pad(clip, (0, SAMPLES - len(clip))) for clip in clips]
    return torch.stack(padded), torch.tensor([int(file.parent.name) for file in files])


def train(kind: type[Keywords], clips: Tensor, digits: Tensor, seed: int) -> Keywords:
    torch.manual_seed(seed)
    model = kind()
    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(clips)).split(_BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches))
    for rows in batches:
        gains = torch.randn(len(rows), 1).mul(0.5).exp()
        varied = (gains * clips[rows]).roll(int(torch.randint(800, ())), 1)
        optimizer.zero_grad()
        F.cross_entropy(model(varied), digits[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-size", default="10x")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    print_row("Seed", "Float", "Quantized", "Points", "Bytes", "Smaller", "Verdict", "CPU time")
    for seed in range(options.seeds):
        weights = options.results / f"float{seed}.pt"
        if not weights.exists():
            model = train(Keywords, *recordings(options.digits / "train"), seed)
            torch.save(model.state_dict(), weights)
        flags = [
            *(weights, "--model", f"{__file__}:Keywords", "--input-shape", f"1,{SAMPLES}"),
            *("--data", options.digits / "train", "--eval-data", options.digits / "test"),
            *("--max-size", options.max_size, "--seed", seed),
        ]
        result = convert(options.results, f"keywords{seed}-{options.max_size}", flags)
        quality = result["quality"]
        print_row(
            seed,
            f"{quality['float_model']:.2f}",
            f"{quality['quantized']:.2f}",
            f"{0 - quality['drop']:+.2f} ± {quality['standard_error']:.2f}",
            f"{result['quantized_bytes']:,}",
            f"{result['size_ratio']:.1f}x",
            result["verdict"],
            f"{result['cpu_seconds']:.0f} s",
        )


if __name__ == "__main__":
    main()
