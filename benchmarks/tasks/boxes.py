"""A pretrained detector on photographs: python -m benchmarks.tasks.boxes DATA RESULTS [CASE...]

DATA holds photos/unlabelled, which is fitted on, and photos/labelled, whose classes are not used.
The file is scored on the latter by how many of the float model's boxes it finds again.
"""

import argparse
import shutil
from pathlib import Path

from benchmarks.accuracy.runs import convert, cost_cells, print_row
from quantize_tool.job.example_rows import evenly_spaced

DETR = "hf:facebook/detr-resnet-50"
CASES = {f"detr-{ratio}x": [DETR, "--max-size", f"{ratio}x"] for ratio in (7, 8, 10)}


def some_photographs(source: Path, results: Path, count: int) -> Path:
    """A folder of so many, evenly spaced."""
    files = sorted(file for file in source.rglob("*") if file.is_file())
    folder, count = results / f"{source.name}-{count}", min(count, len(files))
    folder.mkdir(parents=True, exist_ok=True)
    for number, place in enumerate(evenly_spaced(len(files), count)):
        file = files[place]
        shutil.copyfile(file, folder / f"{number:04}{file.suffix}")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="*", default=["detr-10x"])
    parser.add_argument("--fit", type=int, default=256, help="photographs to fit on")
    parser.add_argument("--score", type=int, default=200, help="photographs to score on")
    options = parser.parse_args()
    fit, score = (
        some_photographs(options.data / "photos" / part, options.results, count)
        for part, count in (("unlabelled", options.fit), ("labelled", options.score))
    )
    for case in options.cases:
        name = f"{case}-{options.fit}-{options.score}"
        result = convert(options.results, name, [*CASES[case], "--data", fit, "--eval-data", score])
        figures = (
            "{measure} {quantized:.1f} ± {standard_error:.1f}".format(**figure)
            for figure in result["quality"]["measures"]
        )
        size = (options.results / f"{name}.onnx").stat().st_size
        print_row(
            name,
            result["verdict"],
            "; ".join(figures),
            f"{size:,} bytes, {result['size_ratio']:.1f}x",
            *cost_cells(result),
        )


if __name__ == "__main__":
    main()
