"""Models that generate: python -m benchmarks.generation.quality DATA RESULTS [CASE...]

DATA holds wikitext2/, multi30k/ and speech/. Each case leaves its folder in RESULTS.
"""

from pathlib import Path

from benchmarks.accuracy.pretrained import wikitext_halves
from benchmarks.accuracy.runs import convert, cost_cells, parse_command, print_row

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def cases(data: Path, results: Path) -> dict[str, list[object]]:
    fit, score = wikitext_halves(data, results)
    scored = ["--eval-data", score]
    text = ["--data", fit, *scored]
    pairs = ["--data", data / "multi30k/train.csv", "--eval-data", data / "multi30k/dev.csv"]
    speech = ["--data", data / "speech/fit", "--eval-data", data / "speech/score"]
    return {
        "smollm2-70MB": [SMOL, "--max-size", "70MB", *text],
        "smollm2-52MB": [SMOL, "--max-size", "52MB", *text],
        "smollm2-70MB-no-data": [SMOL, "--max-size", "70MB", *scored],
        "gpt2-64MB": ["hf:openai-community/gpt2", "--max-size", "64MB", *text],
        "t5-24MB": ["hf:google-t5/t5-small", "--max-size", "24MB", *pairs],
        "flan-t5-base-100MB": ["hf:google/flan-t5-base", "--max-size", "100MB", *pairs],
        "whisper-16MB": ["hf:openai/whisper-tiny", "--max-size", "16MB", *speech],
        "whisper-10MB": ["hf:openai/whisper-tiny", "--max-size", "10MB", *speech],
        "whisper-base-30MB": ["hf:openai/whisper-base", "--max-size", "30MB", *speech],
        "wav2vec2-12x": ["hf:facebook/wav2vec2-base-960h", "--max-size", "12x", *speech],
        "smollm2-360M-185MB": [SMOL.replace("135M", "360M"), "--max-size", "185MB", *text],
    }


def main() -> None:
    options = parse_command(__doc__)
    known = cases(options.data, options.results)
    for name in options.cases or known:
        saved = ["--save-pretrained", options.results / name]
        result = convert(options.results, name, [*known[name], *saved])
        figures = (
            "{measure} {quantized:.3f} against {float_model:.2f}".format(**figure)
            for figure in result["quality"]["measures"]
        )
        print_row(
            name,
            result["verdict"],
            "; ".join(figures),
            f"{result['quantized_bytes']:,} bytes",
            *cost_cells(result),
        )


if __name__ == "__main__":
    main()
