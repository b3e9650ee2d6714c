"""The recipe for a run, from the model and the amount of data. docs/training.md says why."""

import math
from dataclasses import dataclass

import torch

from quantize_tool.capture.nodes import arguments
from quantize_tool.graph.architecture import LAYER_NORMS, is_transformer, work_per_row
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import coded_sites
from quantize_tool.schemes.presets import FLOAT
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.task import Task
from quantize_tool.training.objective import Objective
from quantize_tool.training.optimizer import typical_magnitude
from quantize_tool.training.settings import PRECISIONS, Settings

#: Below this many rows the labels would be learnt by heart, and the teacher matters more.
FEW_ROWS = 4000
_EPOCHS = 2
_FEW_ROW_STEPS = 1200
#: Multiply-adds of forward passes to spend on few rows.
_FEW_ROW_BUDGET = 2e12
#: What quantizing and updating a weight costs in a step, in the same unit.
_WORK_PER_WEIGHT = 300
#: Fewer steps of distillation do not better calibration on the same rows.
_FEWEST_USEFUL_STEPS = 100
_MOST_CHECKS = 10
_TRIAL_SHARE = 0.2
_LONG_RUN = 1600
_BF16_WORK = 5e6
#: Biases and gains have no threshold to cross, so they move by far less of their unit.
_OTHER_SHARE = 0.05
_FEW_ROW_OTHER_RATE = 1e-3


@dataclass(frozen=True)
class Schedule:
    objective: Objective
    #: For weights of the typical magnitude.
    learning_rate: float
    #: The same for weights, and for all other parameters, in `optimizer.parameter_units`.
    weight_rate: float
    other_rate: float
    steps: int
    steps_per_check: int
    augments: bool
    #: False trains the eval graph: no dropout, and BatchNorm on its calibrated statistics.
    train_mode: bool
    dtype: torch.dtype
    #: Whether labelled images are mirrored at random; `evidence.mirrors_help` tells.
    mirrors: bool = False
    #: The step after which the run ends, unless it has bettered the fit by then.
    trial_step: int | None = None


def learns_from_labels(task: Task, settings: Settings, sample: FeedBatch) -> bool:
    has_loss = settings.loss is not None or (task.reads_labels and task.trains_on_labels)
    return sample.labels is not None and has_loss


def choose_schedule(
    model: QuantizedModel,
    feeder: Feeder,
    task: Task,
    settings: Settings,
    distils: bool,
    features: bool,
) -> Schedule:
    """The run's schedule. `distils`: there is a teacher. `features`: its insides can be matched."""
    labelled = learns_from_labels(task, settings, feeder.first)
    per_epoch = math.ceil(feeder.batches_per_epoch / settings.accumulate)
    is_few = feeder.row_count < FEW_ROWS and distils
    sites = model.quantization.sites
    weights = sum(sites[name].size for name in model.quantization.quantized_sites)
    rows_per_step = feeder.batch_size * settings.accumulate
    affordable = _FEW_ROW_BUDGET / (
        work_per_row(model) * rows_per_step + _WORK_PER_WEIGHT * weights
    )
    # Such inputs change the network far more than its weights do.
    configs = model.quantization.plan.values()
    coarse = {c.activations for c in configs if c.activations != FLOAT and not c.has_integer_inputs}
    is_coarse = bool(coarse)
    adds_nothing = is_few and affordable < _FEWEST_USEFUL_STEPS and not (labelled or is_coarse)
    if settings.epochs is not None:
        steps = settings.epochs * per_epoch
    elif adds_nothing and features and not settings.learning_rate:
        steps = 0
    else:
        steps = max(_EPOCHS * per_epoch, int(min(_FEW_ROW_STEPS, affordable)) if is_few else 0)
    transformer = is_transformer(model)
    share_of_magnitude = 0.002 if transformer else 0.01 if is_few else 0.02
    # Calibration brings ternary inputs so near that a higher rate only undoes it.
    starts_near = coarse == {"ternary"} and not (is_few or transformer)
    if is_coarse and not starts_near:
        share_of_magnitude *= 4
    elif transformer or not is_few:
        # A short run has no time to recover from the codes that a high rate flips.
        share_of_magnitude *= min(1, math.sqrt(max(steps, 1) / _LONG_RUN))
    else:
        # A large network gets few steps, and in eval mode no BatchNorm absorbs a jolt.
        share_of_magnitude *= min(1, max(steps, affordable) / _FEW_ROW_STEPS)
    matched = LAYER_NORMS if transformer else ()
    objective = Objective(
        task,
        label_weight=0.0 if not labelled else 0.5 if distils else 1.0,
        teacher_weight=0.0 if not distils else 0.5 if labelled else 1.0,
        features=matched if features and distils else (),
        user_loss=settings.loss,
    )
    has_floats = any(x.is_floating_point() for x in feeder.first.feed.values())
    typical = typical_magnitude(model)
    rate = settings.learning_rate / typical if settings.learning_rate else share_of_magnitude
    other_rate = rate * _OTHER_SHARE
    if is_few and not settings.learning_rate:
        other_rate = max(other_rate, _FEW_ROW_OTHER_RATE)
    # A loss of the user's own, with no teacher, is written for what train mode returns.
    may_train = model.quantization.modes_agree or (not distils and bool(settings.loss))
    # Where no code can flip, tuning that is going to help does so from the start.
    is_on_trial = settings.epochs is None and bool(coded_sites(model.quantization.plan))
    is_on_trial &= not is_coarse
    is_fast = task.tolerates_bf16 and bf16_pays(model, feeder.device)
    return Schedule(
        objective,
        rate * typical,
        rate,
        other_rate,
        steps,
        steps_per_check=per_epoch
        * max(1, math.ceil(steps / per_epoch / _MOST_CHECKS) if is_few else 1),
        augments=is_few and has_floats and steps > _EPOCHS * per_epoch,
        train_mode=may_train and (not distils or (not transformer and (is_coarse or not is_few))),
        dtype=PRECISIONS.get(settings.precision) or (torch.bfloat16 if is_fast else torch.float32),
        trial_step=max(round(_TRIAL_SHARE * steps), 1) if is_on_trial else None,
    )


def bf16_pays(model: QuantizedModel, device: torch.device) -> bool:
    """Whether the processor has bf16 and the work is in large products.

    Depthwise and small layers run slower in it.
    """
    if device.type == "cuda":
        pays = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        calls = model.quantization.eval_graph.calls
        is_dense = all(arguments(call.node).get("groups", 1) == 1 for call in calls)
        pays = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and is_dense
    return pays and work_per_row(model) >= _BF16_WORK
