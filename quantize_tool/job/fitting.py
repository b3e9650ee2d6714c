"""The middle of a job: from its first plan to a fitted and tuned model."""

import time
from dataclasses import dataclass
from functools import partial

from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.graph.architecture import default_batch_size, work_per_row
from quantize_tool.graph.feeding import Feeder, hold_out
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan, make_plan, open_activations, with_tables
from quantize_tool.inputs import Split
from quantize_tool.job.auto_activations import AutoActivations
from quantize_tool.job.identity import identity_of
from quantize_tool.job.job import Job
from quantize_tool.job.request import Request
from quantize_tool.job.scored_rows import ScoredRows, rows_beside_the_fit, rows_without_a_fit
from quantize_tool.lowering.settling import settle_sums
from quantize_tool.outputs.exporting import export_float
from quantize_tool.run import distributed
from quantize_tool.run.run import Run
from quantize_tool.runtime.reader import stored_size
from quantize_tool.schemes.presets import CODED, is_coarse
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.search.budget import Attempt, BudgetSearch
from quantize_tool.search.frontier import Frontier
from quantize_tool.search.sizing import SizeSearch
from quantize_tool.search.space import Bits, SearchSpace, Widths, free_for_bits
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.files import scratch_folder
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness
from quantize_tool.training.loop import History
from quantize_tool.training.teacher import Teacher
from quantize_tool.training.tuning import Tuner, record_output_ranges

#: The final export, the float baseline and their measurement, in trial exports.
_CLOSING_COST = 2.5
#: Multiply-adds a row up to which plain rounding spends a backward pass on the report.
_MOST_WORK_TO_WEIGH = 3e10
_TRIAL_STAGE = "Trying the export"


@dataclass(frozen=True)
class Fitted:
    #: On the CPU.
    model: QuantizedModel
    history: History
    #: The best rows to score on, but for any that the user kept for that.
    rows: ScoredRows
    #: What each layer adds to the task's distance, by its curvature.
    layer_errors: dict[str, float]
    #: The bytes that the file may take, if a size was asked for.
    allowance: int | None = None
    #: Where widths were chosen: (file bytes, predicted error) of the best plan at each size.
    size_curve: tuple[tuple[int, float], ...] = ()
    #: Whether the activations were chosen by measurement.
    weighed_activations: bool = False


def first_plan(job: Job, recipe: Recipe, request: Request, run: Run) -> Plan:
    """The plan that the recipe and the target give, before any search."""
    plan: Plan = make_plan(job.captured, recipe)
    for rule in request.target.plan_rules:
        plan = rule(job.sites, plan, recipe, run.listener.note)
    if not _fits_for_bits(plan, request):
        return plan
    if request.choices.scheme is not None:
        run.listener.note(
            f"The weights are fitted for bits, so {Option('scheme')} can only set activations. "
            f"With {Option('packing', 'fixed')}, layers keep its levels where they suffice."
        )
    return with_tables(plan, job.sites, recipe)


def _fits_for_bits(plan: Plan, request: Request) -> bool:
    """Inputs of two or three levels need tuned codes, so by default they get fixed widths."""
    has_coarse_inputs = any(is_coarse(config.activations) for config in plan.values())
    is_wanted = request.packing is not None or not has_coarse_inputs
    return (
        request.searches
        and request.search_packing == CODED
        and is_wanted
        and bool(free_for_bits(plan))
    )


def fit(job: Job, plan: Plan, recipe: Recipe, request: Request, run: Run) -> Fitted:
    """Round plainly, or fit and tune: by this plan, or by the one that a search finds from it."""
    model = job.converted(plan)
    if request.plain_rounding:
        return _plainly_rounded(model, job, run)
    is_auto = request.chooses_activations(recipe, generates=job.shipped is not None)
    run.store.open(identity_of(job, plan, request, is_auto), request.resume, run.listener)
    space = _search_space(job, plan, request)
    # So that an unsupported operator or a size out of reach costs seconds, not hours.
    run.listener.progress(_TRIAL_STAGE, 0)
    started, sizes = time.monotonic(), _size_search(job, space, request, run)
    _exported_bytes(model, True, job, request, run)
    run.listener.progress(_TRIAL_STAGE, 1)
    run = _sparing_the_end(run, job, time.monotonic() - started)
    tuner = _tuner(model.to(request.device), job, request, run)
    rows = rows_beside_the_fit(job, tuner)
    free = open_activations(plan, job.sites, recipe) if is_auto else []
    auto = AutoActivations(job, tuner.calibrator, free, request.target, run)
    if not request.searches:
        if (rounding := auto.for_plan(plan)) != plan:
            model = job.converted(rounding).to(request.device)
        history = tuner.tune(model)
        errors = tuner.calibrator.rounding_errors(plan)
        return Fitted(model.cpu(), history, rows, errors, weighed_activations=is_auto)
    del model
    frontier = space.measure(tuner.calibrator, run)
    if sizes is None:
        found = _within_budget(job, request, tuner, rows, frontier, auto)
        model, history, plan = found.model.cpu(), found.history, found.plan
        other_bytes = _exported_bytes(model, False, job, request, run) - frontier.bytes_of(plan)
    else:
        chosen, sizes = auto.for_size(sizes, frontier)
        plan, other_bytes = sizes.choose(frontier, run.listener)
        history = tuner.tune(model := job.converted(chosen.given_to(plan)).to(request.device))
    curve = tuple((size + other_bytes, error) for size, error in frontier.curve())
    allowance = sizes.allowance if sizes else None
    return Fitted(model.cpu(), history, rows, frontier.errors_of(plan), allowance, curve, is_auto)


def _plainly_rounded(model: QuantizedModel, job: Job, run: Run) -> Fitted:
    given, rows = job.rows(Split.TRAINING), rows_without_a_fit(job)
    settle_sums(model)
    record_output_ranges(model, [job.example_batch] if given is None else given, 0)
    errors = {}
    if job.task is not None and work_per_row(model) <= _MOST_WORK_TO_WEIGH and not run.is_late:
        calibrator = Calibrator(job.feeder(rows.data), job.task, 0)
        try:
            errors = calibrator.rounding_errors(model.quantization.plan)
        except RuntimeError as error:  # Only the report needs this backward pass.
            run.listener.note(f"The report has no layer's share of the error: {first_line(error)}")
    return Fitted(model, History(), rows, errors)


def _search_space(job: Job, plan: Plan, request: Request) -> SearchSpace:
    if _fits_for_bits(plan, request):
        return Bits(job.sites, plan, job.shipped.copies if job.shipped else {})
    if request.max_size is None:
        return Widths(job.sites, plan, "raised to meet the allowed drop", only_wider=True)
    return Widths(job.sites, plan, "chosen for the size")


def _tuner(model: QuantizedModel, job: Job, request: Request, run: Run) -> Tuner:
    data, validation = job.rows(Split.TRAINING), job.rows(Split.VALIDATION)
    settings = request.settings
    tuner = Tuner.prepare(model, job.loaded.module, data, validation, settings, run, job.task)
    if request.max_drop is not None and tuner.held_out is None:
        tuner.data, tuner.held_out = hold_out(tuner.data, settings.seed)
    return tuner


def _size_search(job: Job, space: SearchSpace, request: Request, run: Run) -> SizeSearch | None:
    if (limit := request.max_size) is None:
        return None
    float_bytes = 0
    if job.shipped:
        float_bytes = job.shipped.float_bytes()
    elif limit.is_ratio and run.is_first_process:
        with scratch_folder() as folder:
            path = folder / "float.onnx"
            export_float(job.reference, job.example_feed, path, job.translator)
            float_bytes = stored_size(path)
    file_bytes = partial(_exported_bytes, validates=False, job=job, request=request, run=run)
    float_bytes = distributed.from_first(float_bytes)
    return SizeSearch(space, limit, job.converted, file_bytes, float_bytes)


def _within_budget(
    job: Job,
    request: Request,
    tuner: Tuner,
    rows: ScoredRows,
    frontier: Frontier,
    auto: AutoActivations,
) -> Attempt:
    assert request.max_drop is not None
    if Split.VALIDATION not in job.data:
        tuner.run.listener.note(
            f"Without {Option('val_data')}, {Option('max_drop')} is judged on {rows.name}"
            + (", which the float model has seen." if Split.TRAINING in job.data else ".")
        )

    def exactly(plan: Plan) -> QuantizedModel:
        return job.converted(plan).to(request.device)

    def build(plan: Plan) -> QuantizedModel:
        return exactly(auto.for_budget(frontier, plan))

    fallback = exactly if auto.prepare_for_budget(frontier) else None
    found = BudgetSearch(tuner, build, rows.data, request.max_drop, frontier, fallback).find()
    if found.model.quantization.plan != found.plan:
        auto.for_budget(frontier, found.plan, tells=True)
    return found


def _exported_bytes(
    model: QuantizedModel, validates: bool, job: Job, request: Request, run: Run
) -> int:
    size = 0
    if run.is_first_process:
        size = job.trial_size(model, request.target, validates)
    return int(distributed.from_first(size))


def _sparing_the_end(run: Run, job: Job, trial_seconds: float) -> Run:
    """The run with time kept free to export and score its result."""
    if not run.has_time_limit:
        return run
    closing = _CLOSING_COST * distributed.largest([trial_seconds])[0] + _scoring_seconds(job)
    if (run := run.sparing(closing)).is_late:
        raise InputError(
            f"{Option('time_limit')} leaves no time to tune: exporting and checking this model "
            f"take about {closing:.0f} s on their own. Allow more, or use "
            f"{Option('plain_rounding', True)}."
        )
    return run


def _scoring_seconds(job: Job) -> float:
    """About how long the closing score takes: the float model and the file each see every row."""
    data = job.rows(Split.EVALUATION) or job.rows(Split.VALIDATION)
    if data is None:
        return 0
    reference = job.reference
    feeder, teacher = Feeder(reference, data, default_batch_size(reference)), Teacher(reference)
    with own_randomness(0):
        teacher(feeder.first)  # The first call also allocates memory.
        started, rows = time.monotonic(), 0
        for sample in feeder.draw(2 * feeder.batch_size, 0):
            teacher(sample)
            rows += len(sample)
        return distributed.largest([2 * (time.monotonic() - started) * feeder.row_count / rows])[0]
