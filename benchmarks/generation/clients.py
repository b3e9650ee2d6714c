"""Whether Optimum and transformers.js write what plain onnxruntime does, from the same folders.

python -m benchmarks.generation.clients PYTHON_WITH_OPTIMUM RECORDINGS FOLDER...
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.accuracy.runs import print_row
from benchmarks.browser import chromium
from quantize_tool.decoding.transcribing import Spelling
from quantize_tool.decoding.writers import writer_in
from quantize_tool.inputs.datasets.recordings import read_recording
from quantize_tool.inputs.examples.example import Example

HERE = Path(__file__).parent
TEXTS = {
    "language-model": ["What is the capital of France?", "Name three fruits.", "Hello!"],
    "translation": [
        f"translate English to German: {text}"
        for text in ("The house is small.", "Two dogs play in the snow.", "Good morning!")
    ],
}


@dataclass(frozen=True)
class Case:
    folder: str
    #: A task's name, or "letters" for a model without a decoder.
    task: str
    #: Texts, or the paths of recordings at the model's rate.
    prompts: Sequence[str]
    tokens: int = 32


def in_onnxruntime(case: Case) -> list[str]:
    writer = replace(writer_in(Path(case.folder)), max_new_tokens=case.tokens)
    engine, found = writer.saved_engine(Path(case.folder), kernels=False), []
    for prompt in case.prompts:
        source = prompt if case.task in TEXTS else Path(prompt)
        source = ({"role": "user", "content": prompt},) if case.task == "language-model" else source
        found.append(writer.write(engine, writer.pieces(Example(source)))[0].text.strip())
    return found


def in_optimum(python: Path, cases: Sequence[Case]) -> list[list[str]]:
    command = [python, "-P", HERE / "in_optimum.py", json.dumps(list(map(asdict, cases)))]
    return _stripped(json.loads(subprocess.check_output(command).splitlines()[-1]))


def in_chromium(cases: Sequence[Case]) -> list[list[str]]:
    site, job = chromium.transformers_js(), []
    with tempfile.TemporaryDirectory() as scratch:
        for number, case in enumerate(cases):
            site[f"saved/model{number}"], prompts = Path(case.folder), list(case.prompts)
            for place, prompt in enumerate(prompts if case.task not in TEXTS else ()):
                prompts[place] = name = f"samples{number}-{place}"
                site[name] = Path(scratch, name)
                read_recording(Path(prompt), 16000).mean(0).numpy().tofile(site[name])
            job.append(asdict(replace(case, folder=f"model{number}", prompts=prompts)))
        return _stripped(chromium.run_module(HERE / "in_browser.mjs", job, site, timeout=900))


def _stripped(answers: list[list[str]]) -> list[list[str]]:
    return [[text.strip() for text in texts] for texts in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    options, cases = parser.parse_args(), []
    recordings = list(map(str, sorted(options.recordings.iterdir())[:3]))
    for folder in options.folders:
        task = "letters" if isinstance(writer := writer_in(folder), Spelling) else writer.task
        cases.append(
            Case(str(folder), task, TEXTS.get(task, recordings), 32 if task in TEXTS else 96)
        )
    clients = {"Optimum": in_optimum(options.python, cases), "transformers.js": in_chromium(cases)}
    for number, case in enumerate(cases):
        expected = in_onnxruntime(case)
        for client, found in clients.items():
            others = [(a, b) for a, b in zip(expected, found[number], strict=True) if a != b]
            same = f"{len(expected) - len(others)} of {len(expected)} the same"
            print_row(Path(case.folder).name, client, same, *others)


if __name__ == "__main__":
    main()
