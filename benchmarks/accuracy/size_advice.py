"""The size advice against trying: python -m benchmarks.accuracy.size_advice DATA RESULTS [CASE...]

A case is one of benchmarks.accuracy.pretrained or benchmarks.tasks.texts whose verdict is `close`.
The smallest such size is then found by bisection, down to a third, without use of the estimate.
"""

import math

from benchmarks.accuracy import pretrained
from benchmarks.accuracy.runs import convert, parse_command, print_row
from benchmarks.tasks import texts

CASES = ("resnet18-10x", "minilm-8MB", "reranker-10x-256")
#: They leave the size known to 7%.
BISECTIONS = 4


def main() -> None:
    options = parse_command(__doc__)
    known = pretrained.cases(options.data, options.results)
    known |= texts.cases(options.data, options.results)
    for name in options.cases or CASES:
        model, _, _, *rows = known[name]
        first = convert(options.results, name, known[name])
        if first["verdict"] != "close":
            raise SystemExit(f"{name} is {first['verdict']}. Start from a larger size.")
        low, high, runs = first["quantized_bytes"] / 3, first["quantized_bytes"], [first]
        for _ in range(BISECTIONS):
            size = round(math.sqrt(low * high) / 1e3)
            flags = [model, "--max-size", f"{size}kB", *rows]
            runs.append(convert(options.results, f"{name}-at-{size}kB", flags))
            is_close = runs[-1]["verdict"] == "close"
            low, high = (low, size * 1e3) if is_close else (size * 1e3, high)
        for run in runs:
            estimate = run["estimated_close_bytes"]
            advice = f"{estimate:,} ({estimate / high - 1:+.0%})" if estimate else "none"
            print_row(name, f"{run['quantized_bytes']:,}", run["verdict"], advice, f"{high:,.0f}")


if __name__ == "__main__":
    main()
