"""DistilBERT on SST-2: python -m benchmarks.accuracy.sst2 DATA RESULTS

DATA holds train.tsv and dev.tsv, sentence-level, as text<TAB>label.
"""

import argparse
from pathlib import Path

from benchmarks.accuracy.runs import convert, points, print_row

MODEL = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    data = ["--data", options.data / "train.tsv", "--eval-data", options.data / "dev.tsv"]
    result = convert(
        options.results, "distilbert", [MODEL, "--scheme", "ttq", "--time-limit", "30m", *data]
    )
    scores = "{quantized:.2f} against {float_model:.2f}".format(**result["quality"])
    cost = f"{result['wall_seconds']:.0f} s"
    print_row(
        "DistilBERT", f"{points(result):+.2f} ({scores})", f"{result['size_ratio']:.1f}x", cost
    )
