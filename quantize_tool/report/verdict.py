"""One word for how the quantized model compares with the float one, and what to try next."""

import math
import sys
from dataclasses import dataclass
from typing import Literal

from quantize_tool.tasks.measures import Reading, is_near_chance
from quantize_tool.tasks.parts import SHOWN, Part
from quantize_tool.tasks.scoring import Score

Verdict = Literal["close", "degraded", "broken", "unmeasured"]
#: Real rows that shaped nothing, those that the model was fitted on, or made-up ones.
RowKind = Literal["unseen", "fitted", "synthetic", "random"]

_ORDER: tuple[Verdict, ...] = ("close", "degraded", "broken")
_FEWEST_ROWS = 8
#: On fewer rows a fit can reproduce the float model without being like it anywhere else.
_FEWEST_FITTED_ROWS = 256
#: With two standard errors added, a close drop must stay within this many times its limit.
_DOUBT = 3
_MOST_DECADES = 100
_NEAR_CHANCE = "The float model is near chance on the labels, so they are left aside."


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    #: The reading that decided it.
    reading: Reading | None = None
    #: Why the figures do not settle it, or why they flatter.
    caveat: str = ""
    #: True if the whole is close, and a class, a size of object or a group of rows is not.
    is_of_part: bool = False


def judge(score: Score | None, rows: RowKind, chance: float | None = None) -> Judgement:
    """docs/tasks.md gives the rules. `chance` is what guessing scores on the labels."""
    if score is None:
        return Judgement("unmeasured", None, "The model has no floating-point output to score.")
    drops, suspects = _evidence(score, chance)
    headline = drops[0][0]
    caveat = _NEAR_CHANCE if _are_labels_idle(score, chance) else ""
    levels = [(_level(reading, drop), reading) for reading, drop in drops]
    verdict, decisive = max(levels, key=lambda pair: _ORDER.index(pair[0]))
    # Once the whole is not close, it says more than its worst part does.
    shown = [part for part in suspects if part.luck <= SHOWN and verdict == "close"]
    if shown:
        worst = max(shown, key=lambda part: _severity(part.reading))
        verdict, decisive = _level(worst.reading, worst.reading.drop), worst.reading
        caveat = f"{worst.basis} {caveat}".strip()
    if rows == "random" or (rows == "synthetic" and verdict != "broken"):
        return Judgement("unmeasured", headline, "Made-up inputs cannot show how good it is.")
    if score.found_nothing:
        return Judgement("unmeasured", headline, "Neither model finds anything in these rows.")
    if rows == "fitted":
        caveat = f"{caveat} These rows also shaped the model, which flatters it.".strip()
    if verdict != "close":
        return Judgement(verdict, decisive, caveat, bool(shown))
    if not _is_certain(headline, score.rows, rows):
        return Judgement("unmeasured", headline, f"{caveat} They are too few to tell.".strip())
    if suspects:
        caveat = f"{suspects[0].basis} They are too few to tell whether that is luck. {caveat}"
        return Judgement("unmeasured", suspects[0].reading, caveat.strip())
    if score.parts.has_one_class:
        caveat = f"{caveat} The rows hold one class only, and too few of the others to tell."
        return Judgement("unmeasured", headline, caveat.strip())
    return Judgement("close", headline, f"{caveat} {score.parts.too_few}".strip())


def excess(score: Score, chance: float | None = None) -> float:
    """The worst drop over its limit. Up to 1, no reading speaks against `close`."""
    drops, suspects = _evidence(score, chance)
    drops += [(part.reading, part.reading.drop) for part in suspects]
    return max(_over_limit(reading, drop) for reading, drop in drops)


def _over_limit(reading: Reading, drop: float) -> float:
    if reading.measure.limits is None:
        return 0
    limit = reading.measure.limits(reading.float_model)[0]
    if reading.against_float and reading.measure.unit == " dB":
        return float(10 ** min((drop - limit) / 10, _MOST_DECADES))
    return drop / max(limit, sys.float_info.min)


def _are_labels_idle(score: Score, chance: float | None) -> bool:
    return not score.headline.against_float and is_near_chance(score.headline, chance)


def _evidence(score: Score, chance: float | None) -> tuple[list[tuple[Reading, float]], list[Part]]:
    """The readings that have a say, the headline first, with their drops; and the suspect parts."""
    headline, graded = score.headline, [r for r in score.readings if r.is_graded]
    suspects = [part for part in score.parts.suspects if part.reading.is_graded]
    if _are_labels_idle(score, chance):
        graded = [r for r in score.readings if r.against_float and r.measure.limits]
        headline = score.worst_output or headline
        suspects = [part for part in score.parts.suspects if part.reading.against_float]
    # Of many readings one is bad by luck, so all but the headline get the benefit of the doubt.
    return [(headline, headline.drop), *((r, r.drop - r.standard_error) for r in graded)], suspects


def _level(reading: Reading, drop: float) -> Verdict:
    if reading.measure.limits is None:
        return "close"
    close, broken = reading.measure.limits(reading.float_model)
    return "close" if drop <= close else "degraded" if drop <= broken else "broken"


def _severity(reading: Reading) -> tuple[int, float]:
    return _ORDER.index(_level(reading, reading.drop)), reading.drop


def _is_certain(reading: Reading, count: int, rows: RowKind) -> bool:
    if count < (_FEWEST_FITTED_ROWS if rows == "fitted" else _FEWEST_ROWS):
        return False
    # Where no row differs the jackknife gives 0, although the next row might.
    error = max(reading.standard_error, 100 / count if reading.measure.is_coarse else 0)
    close = reading.measure.limits(reading.float_model)[0] if reading.measure.limits else math.inf
    return reading.drop + 2 * error <= _DOUBT * close


def sentence(judgement: Judgement, score: Score | None, rows_name: str, next_call: str) -> str:
    """The summary's first line."""
    parts, reading = [f"{judgement.verdict}."], judgement.reading
    if reading is not None and score is not None:
        has_others = any(other.output != reading.output for other in score.readings)
        name = reading.measure.name + (f" of {reading.output}" if has_others else "")
        name = capitalized(name)
        found, original = (figure(x, reading) for x in (reading.quantized, reading.float_model))
        spread = plus_minus(reading.standard_error)
        rows = f"on {score.rows:,} {rows_name}"
        if math.isnan(reading.quantized):
            parts.append(f"The file gives NaN {rows}.")
        elif reading.against_float and reading.measure.unit == " dB":
            parts.append(f"{name} is {found}{spread} {rows}.")
        else:
            change = "drop" if reading.drop >= 0 else "gain"
            change = "loss" if reading.drop >= 0 and reading.measure.lower_is_better else change
            unit = " points" if reading.measure.unit == "%" else reading.measure.unit
            parts.append(
                f"{name} is {found} against {original} in float, a {change} of "
                f"{number(abs(reading.drop))}{spread}{unit}, {rows}."
            )
    parts += filter(None, [judgement.caveat, score.remark if score else ""])
    return " ".join(["Verdict:", *parts, *([f"Try: {next_call}"] if next_call else [])])


def capitalized(name: str) -> str:
    """With a capital first, unless it starts with a word such as chrF or nDCG."""
    return name[0].upper() + name[1:] if name.split()[0].islower() else name


def number(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 1 or not value else f"{value:#.3g}"


def significant(value: float, digits: int) -> str:
    """With no exponent for hundreds and thousands."""
    return f"{float(f'{value:.{digits}g}'):,g}"


def plus_minus(standard_error: float) -> str:
    return f" ± {significant(standard_error, 2)}" if standard_error else ""


def figure(value: float, reading: Reading) -> str:
    return number(value) + reading.measure.unit
