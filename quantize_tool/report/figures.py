"""The figures that a run reports."""

from dataclasses import asdict, dataclass

from quantize_tool.tasks.measures import Reading
from quantize_tool.tasks.scoring import Score

#: Of the classes, objects and groups of rows that look lost, this many are listed.
_MOST_PARTS = 5


@dataclass(frozen=True)
class Figure:
    """One measure of one output."""

    output: str
    measure: str
    float_model: float
    quantized: float
    #: Positive where the quantized model is worse.
    drop: float
    standard_error: float
    unit: str
    #: False if it is measured on labels.
    against_float: bool

    @classmethod
    def of(cls, reading: Reading) -> "Figure":
        return cls(
            reading.output,
            reading.measure.name,
            reading.float_model,
            reading.quantized,
            reading.drop,
            reading.standard_error,
            reading.measure.unit.strip(),
            reading.against_float,
        )


@dataclass(frozen=True)
class Quality(Figure):
    """The figure to quote, from the exported file in plain onnxruntime, and all the others."""

    task: str
    #: The main output's agreement with the float model; for an embedding, the neighbours kept.
    agreement: float
    rows: int
    #: Which rows, in words.
    data: str
    measures: tuple[Figure, ...]
    #: The output that is furthest from the float model's.
    worst_output: str
    #: Where the loss falls: by class, by the size of objects and by the length of rows.
    breakdown: tuple[Figure, ...] = ()

    @classmethod
    def from_score(cls, score: Score, task: str, main_output: str, data: str) -> "Quality":
        own = [r for r in score.readings if r.against_float and r.output == main_output]
        own.sort(key=lambda reading: not reading.measure.name.startswith("agreement"))
        parts = [part.reading for part in score.parts.suspects if part.reading.is_graded]
        return cls(
            **asdict(Figure.of(score.headline)),
            task=task,
            agreement=next(iter(own), score.worst_output or score.headline).quantized,
            rows=score.rows,
            data=data,
            measures=tuple(map(Figure.of, (*score.readings, *parts[:_MOST_PARTS]))),
            worst_output=(score.worst_output or score.headline).output,
            breakdown=tuple(map(Figure.of, score.parts.breakdown)),
        )


@dataclass(frozen=True)
class Int8Peer:
    """The float model as onnxruntime's own tools quantize it: the usual alternative."""

    #: "static" or "dynamic".
    form: str
    bytes: int
    #: On the measure and the rows of the quality; None without real rows to calibrate it on.
    score: float | None
    latency_ms: float = 0.0
