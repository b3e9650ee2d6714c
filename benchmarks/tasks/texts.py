"""A reranker, a tagger and a reader: python -m benchmarks.tasks.texts DATA RESULTS [CASE...]

DATA holds wikitext2/. The rows are made from its articles by rule and have no labels, so every
figure is against the float model. Every second article is fitted on, and the others are scored.
"""

import argparse
import csv
import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.runs import convert, print_row

RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
TAGGER = "hf:dslim/bert-base-NER"
READER = "hf:distilbert/distilbert-base-cased-distilled-squad"
QUERIES, PASSAGES, SENTENCES, QUESTIONS = 64, 8, 400, 300
_PASSAGE_WORDS = 45
_CLAUSE = re.compile(r"([A-Z][\w' -]{3,40}?) (was|were|is|are|[a-z]{3,}ed) ([\w' -]{15,90})[,.;]")
_NO_SUBJECT = re.compile(r"(It|He|She|They|This|These|There|In|On|As|At|By|After|When|While)\b")


@dataclass(frozen=True)
class Paragraph:
    title: str
    heading: str
    sentences: tuple[str, ...]


def as_written(line: str) -> str:
    """The line without WikiText's spaces around punctuation."""
    line = re.sub(r" @(.)@ ", r"\1", line.strip())
    line = re.sub(r'" (.*?) "', r'"\1"', line)
    return re.sub(r" (?=[,.;:!?%)\]]|'s?\b|' )|(?<=[(\[$]) ", "", line)


def articles(data: Path) -> list[list[Paragraph]]:
    """Each article's paragraphs, less the sentences in which a rare word was blanked out."""
    (source,) = (data / "wikitext2").glob("*valid*")
    found: list[list[Paragraph]] = []
    title = heading = ""
    for line in map(as_written, source.read_text(encoding="utf-8").splitlines()):
        if re.fullmatch(r"= [^=]+ =", line):
            title, heading = line.strip("= "), ""
            found.append([])
        elif line.startswith("="):
            heading = line.strip("= ")
        elif len(line) > 200:
            sentences = re.split(r'(?<=[a-z0-9)"]{2}[.!?]) (?=[A-Z<])', line)
            if whole := tuple(sentence for sentence in sentences if "<unk>" not in sentence):
                found[-1].append(Paragraph(title, heading, whole))
    return found


def _some(rows: Iterable, count: int) -> list:
    rows = list(dict.fromkeys(rows))
    return random.Random(0).sample(rows, min(count, len(rows)))


def _questions_on(sentence: str) -> Iterator[str]:
    """Questions for the subject, the year and the place of a sentence such as 'X was Y in Z.'"""
    if not (clause := _CLAUSE.match(sentence)):
        return
    subject, verb, rest = clause.groups()
    if not _NO_SUBJECT.match(subject):
        yield f"{'Who' if subject.istitle() and subject[:4] != 'The ' else 'What'} {verb} {rest}?"
    if verb.endswith("ed"):
        return
    subject = re.sub(r"^(The|A|An|It|He|She|They|This)\b", lambda word: word[0].lower(), subject)
    for word, tail in (("When", r" (in|on) [\w ]*\d{4}"), ("Where", r" (in|at|near) (the )?[A-Z]")):
        if found := re.search(tail, rest):
            yield f"{word} {verb} {subject} {rest[: found.start()]}?"
            return
    if found := re.search(r" (by|as|for|with|from|of) ", rest):
        yield f"What {verb} {subject} {rest[: found.end() - 1]}?"


def questions(paragraphs: Sequence[Paragraph], count: int = QUESTIONS) -> list[tuple[str, str]]:
    rows = (
        (question, " ".join(paragraph.sentences))
        for paragraph in paragraphs
        if len(paragraph.sentences) > 1
        for sentence in paragraph.sentences
        for question in _questions_on(sentence)
    )
    return _some(rows, count)


def sentences(paragraphs: Sequence[Paragraph], count: int = SENTENCES) -> list[tuple[str]]:
    return _some(((text,) for each in paragraphs for text in each.sentences), count)


def _passage(paragraph: Paragraph) -> str:
    kept: list[str] = []
    for sentence in paragraph.sentences:
        kept += sentence.split() if len(kept) < _PASSAGE_WORDS else []
    return " ".join(kept)


def searches(paragraphs: Sequence[Paragraph], count: int = QUERIES) -> list[tuple[str, str]]:
    """Headings and questions, each with the passages that a search by rare words finds first."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    passages = {text: words(text) for text in map(_passage, paragraphs)}
    uses = Counter(word for found in passages.values() for word in found)
    headings = (f"{each.title} {each.heading}".lower() for each in paragraphs if each.heading)
    queries = _some((heading for heading in headings if "<unk>" not in heading), count // 2)
    queries += [question.lower() for question, _ in questions(paragraphs, count - len(queries))]
    rows = []
    for query in queries:
        rarity = {word: math.log(len(passages) / uses[word]) for word in words(query) & uses.keys()}
        merits = {
            text: math.fsum(rarity[word] for word in found & rarity.keys())
            for text, found in passages.items()
        }
        rows += [(query, text) for text in sorted(merits, key=merits.get)[-PASSAGES:]]
    return rows


def written(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def cases(data: Path, results: Path) -> dict[str, list[object]]:
    every, named = articles(data), dict[str, list[object]]()
    halves = [[each for article in every[start::2] for each in article] for start in (0, 1)]
    for name, model, size, make, header in (
        ("reranker", RERANKER, "10x", searches, ["query", "passage"]),
        ("reader", READER, "12x", questions, ["question", "context"]),
        ("tagger", TAGGER, "12x", sentences, ["text"]),
    ):
        fit, score = (
            written(results / f"{name}-{use}.csv", header, make(half))
            for use, half in zip(("fit", "score"), halves, strict=True)
        )
        named[f"{name}-{size}"] = [model, "--max-size", size, "--data", fit, "--eval-data", score]
        for scheme in ("int8", "binary"):
            plain = ["--scheme", scheme, "--plain-rounding"]
            named[f"{name}-{scheme}"] = [model, *plain, "--eval-data", score]
    more = written(results / "more-queries.csv", ["query", "passage"], searches(halves[1], 256))
    named["reranker-10x-256"] = [*named["reranker-10x"][:-1], more]
    return named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="*", help="a case, or one such as tagger-8x at another size")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    known = cases(options.data, options.results)
    for name in options.cases or known:
        if name not in known:
            model, _, size = name.partition("-")
            flags = next(flags for case, flags in known.items() if case.startswith(f"{model}-"))
            known[name] = [*flags[:2], size, *flags[3:]]
        result = convert(options.results, name, known[name])
        figures = (
            "{measure} {quantized:.2f} ± {standard_error:.2f}".format(**figure)
            for figure in result["quality"]["measures"]
        )
        int8 = result["int8"]
        print_row(
            name,
            result["task"],
            result["verdict"],
            "; ".join(figures),
            f"{result['quantized_bytes']:,} bytes, {result['size_ratio']:.1f}x",
            f"int8 {int8['score']:.2f} in {int8['bytes']:,} bytes"
            if int8 and int8["score"] is not None
            else "",
            f"{result['cpu_seconds']:.0f} s of CPU, {result['peak_bytes'] / 1e9:.1f} GB",
        )


if __name__ == "__main__":
    main()
