"""Pretrained models on real data: python -m benchmarks.accuracy.pretrained DATA RESULTS [CASE...]

DATA holds photos/unlabelled, photos/labelled, stsb/train.csv, stsb/dev.csv and wikitext2/.
"""

import csv
from pathlib import Path

from benchmarks.accuracy.runs import convert, cost_cells, parse_command, print_row

RESNET = "timm:resnet18.a1_in1k"
VIT = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = 3000


def unlabelled_sentences(data: Path, results: Path, count: int) -> Path:
    """Training sentences, spread over the file's genres, without those that are also scored."""

    def sentences(name: str) -> list[str]:
        with (data / "stsb" / name).open(encoding="utf-8", newline="") as file:
            return list(dict.fromkeys(text for row in csv.reader(file) for text in row[:2]))

    scored = set(sentences("dev.csv"))
    others = [text for text in sentences("train.csv") if text not in scored]
    path = results / f"sentences-{count}.txt"
    lines = (others[number * len(others) // count] for number in range(count))
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def wikitext_halves(data: Path, results: Path) -> tuple[Path, Path]:
    """Paragraphs to fit on and to score on, from different articles."""
    (source,) = (data / "wikitext2").glob("*valid*")
    lines = [line for line in source.read_text(encoding="utf-8").splitlines() if len(line) > 200]
    paths = results / "wiki-fit.txt", results / "wiki-score.txt"
    for path, part in zip(paths, (lines[:512], lines[-300:]), strict=True):
        path.write_text("\n".join(part), encoding="utf-8")
    return paths


def cases(data: Path, results: Path) -> dict[str, list[object]]:
    scored = ["--eval-data", data / "photos/labelled"]
    photos = ["--data", data / "photos/unlabelled", *scored]
    sentences = unlabelled_sentences(data, results, SENTENCES)
    pairs = ["--data", sentences, "--eval-data", data / "stsb/dev.csv"]
    fit, score = wikitext_halves(data, results)
    text = ["--data", fit, "--eval-data", score]
    named: dict[str, list[object]] = {
        "resnet18-ttq": [RESNET, "--scheme", "ttq", *photos],
        "resnet18-16x": [RESNET, "--max-size", "16x", *photos],
        "resnet18-ttq-int8": [RESNET, "--scheme", "ttq", "--activations", "int8", *photos],
        "resnet18-24x": [RESNET, "--max-size", "24x", *photos],
        "resnet18-10x": [RESNET, "--max-size", "10x", *photos],
        "resnet18-ttq-no-data": [RESNET, "--scheme", "ttq", *scored],
        "resnet18-16x-no-data": [RESNET, "--max-size", "16x", *scored],
        "minilm-ttq": [MINILM, "--scheme", "ttq", *pairs],
        "minilm-5.4MB": [MINILM, "--max-size", "5.4MB", *pairs],
        "minilm-8MB": [MINILM, "--max-size", "8MB", *pairs],
        "resnet50-16x": ["timm:resnet50.a1_in1k", "--max-size", "16x", *photos],
        "efficientnet-10x": ["timm:efficientnet_b0.ra_in1k", "--max-size", "10x", *photos],
        "mobilenetv2-10x": ["timm:mobilenetv2_100.ra_in1k", "--max-size", "10x", *photos],
        "vit-10x": [VIT, "--max-size", "10x", *photos],
        "dinov2-10x": ["hf:facebook/dinov2-small", "--max-size", "10x", *photos],
        "distilgpt2-8x": ["hf:distilbert/distilgpt2", "--max-size", "8x", *text],
    }
    sized = {name: flags for name, flags in named.items() if "--max-size" in flags}
    return named | {f"{n}-float": [*flags, "--activations", "float"] for n, flags in sized.items()}


def main() -> None:
    options = parse_command(__doc__)
    known = cases(options.data, options.results)
    for name in options.cases or known:
        result = convert(options.results, name, known[name])
        figures = (
            "{measure} {quantized:.3f} against {float_model:.2f}".format(**figure)
            for figure in result["quality"]["measures"]
        )
        size = (options.results / f"{name}.onnx").stat().st_size
        print_row(
            name,
            "; ".join(figures),
            f"{size:,} bytes, {result['size_ratio']:.1f}x",
            *cost_cells(result),
        )


if __name__ == "__main__":
    main()
