"""Every measure of MiniLM in int8: python -m benchmarks.accuracy.int8_neighbours DATA RESULTS

The command's summary gives only the first.
"""

import sys
from pathlib import Path

from benchmarks.accuracy.peer_cases import opened, summary
from quantize_tool.assessment.measuring import outputs_of_file, score_outputs
from quantize_tool.inputs import Split
from quantize_tool.outputs.exporting import export_float
from quantize_tool.runtime.int8_peer import write_int8


def main(data: Path, results: Path) -> None:
    job = opened("minilm", data, results)
    exact, path = results / "minilm-float.onnx", results / "minilm-int8.onnx"
    export_float(job.reference, job.example_feed, exact)
    batches = job.feeder(job.rows(Split.TRAINING)).draw(128, 0)
    form = write_int8(exact, path, ({n: x.numpy() for n, x in b.feed.items()} for b in batches))
    rows = job.feeder(job.rows(Split.EVALUATION))
    print(
        form,
        summary(
            path,
            score_outputs(
                outputs_of_file(path, job.reference),
                job.reference,
                job.scoring_task,
                rows,
                "",
                None,
                None,
            ),
        ),
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
