"""Brevitas without training: python -m benchmarks.accuracy.post_training DATA RESULTS CASE...

The models, rows and scoring are those of `pretrained`. Weights get a scale and a zero point for
each channel, searched for the least squared error, and tables and a convolution network's first and
last layer keep 8 bits. Each method is tried on a few rows, and the one that stays nearest to float
on other unlabelled rows is then fitted on all of them. Its file is scored in onnxruntime.
"""

import argparse
import copy
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from brevitas.export import export_onnx_qcdq
from brevitas.graph.calibrate import bias_correction_mode
from brevitas.graph.gpfq import gpfq_mode
from brevitas.graph.gptq import gptq_mode
from brevitas.graph.qronos import Qronos
from brevitas.quant import Int8WeightPerTensorFloat, ShiftedUint8WeightPerChannelFloatMSE
from timm.models import ResNet
from torch import Tensor, nn

from benchmarks.accuracy import peers
from benchmarks.accuracy.peer_cases import opened, print_result, summary
from benchmarks.accuracy.runs import Result, remembered
from quantize_tool.assessment.measuring import outputs_of_file, score_outputs
from quantize_tool.capture.structure import tensors_in
from quantize_tool.graph.feeding import Feeder
from quantize_tool.inputs import Split
from quantize_tool.job.job import Job
from quantize_tool.support.batches import FeedBatch
from quantize_tool.training.teacher import Teacher

Inputs = tuple[Tensor, ...]
#: GPFQ is left out: it quantizes a whole layer anew for each column, which takes hours on a CPU.
METHODS = {"GPTQ": gptq_mode, "Qronos": functools.partial(gpfq_mode, algorithm_impl=Qronos)}
#: By model, the rows of a batch. Every pass quantizes the weights, so batches are large.
BATCH_ROWS = {"resnet18": 32, "minilm": 125}
_TRIAL_BATCHES = 4
#: The search runs once, before the weights move.
_WEIGHTS = ShiftedUint8WeightPerChannelFloatMSE.let(scaling_impl_type="parameter_from_stats")


class Flat(nn.Module):
    """The model with tensors alone for inputs and outputs, as the exporter needs."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, list(names)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.model(**dict(zip(self.names, inputs, strict=True)))))

    def inputs(self, batch: FeedBatch) -> tuple[Tensor, ...]:
        return tuple(batch.feed[name] for name in self.names)


class Stage(nn.Module):
    """A part of a network with its inputs in the quantized and in the float model.

    Brevitas runs the model from its start for each layer, with quantization on and then off. Stages
    give it the same inputs in a third of the time.
    """

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part
        self.layers = [
            x for x in peers.weighted_layers(part).values() if hasattr(x, "weight_quant")
        ]

    def forward(self, quantized: Inputs, exact: Inputs) -> Any:
        return self.part(*(quantized if self.layers[0].weight_quant.is_quant_enabled else exact))


def parts_of(flat: Flat) -> list[nn.Module]:
    net = flat.model
    if not isinstance(net, ResNet):
        return [flat]
    stem = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool)
    blocks = *net.layer1, *net.layer2, *net.layer3, *net.layer4
    return [stem, *blocks, nn.Sequential(net.global_pool, net.fc)]


@torch.no_grad()
def fitted(job: Job, bits: int, method: str, batches: Sequence[FeedBatch]) -> Flat:
    exact, flat = (Flat(copy.deepcopy(job.loaded.module), batches[0].feed).eval() for _ in range(2))
    layers = peers.weighted_layers(flat)
    names = [name for name, layer in layers.items() if not isinstance(layer, nn.Embedding)]
    kept = {names[0], names[-1]} if isinstance(flat.model, ResNet) else set()
    for name in names:
        weights = _WEIGHTS.let(bit_width=8 if name in kept else bits)
        flat.set_submodule(name, peers.quantized_twin(layers[name], weights))
    flat.eval()(*flat.inputs(batches[0]))
    pairs = [(flat.inputs(batch),) * 2 for batch in batches]
    parts = list(zip(parts_of(flat), parts_of(exact), strict=True))
    for part, exact_part in parts:
        with METHODS[method](Stage(part), act_order=True) as fit:
            for _ in range(fit.num_layers):
                for pair in pairs:
                    fit.model(*pair)
                fit.update()
        if part is not parts[-1][0]:
            pairs = [((part(*x),), (exact_part(*y),)) for x, y in pairs]
    # Brevitas gives a table one scale in all, and its file takes a byte a weight anyway.
    for name in layers.keys() - names:
        flat.set_submodule(name, peers.quantized_twin(layers[name], Int8WeightPerTensorFloat))
    # Qronos makes up for the error of earlier layers, and bias correction would undo that.
    if method == "GPTQ":
        with bias_correction_mode(flat.eval()):
            for batch in batches:
                flat(*flat.inputs(batch))
    return flat.eval()


@torch.no_grad()
def distance(job: Job, flat: Flat, batches: Sequence[FeedBatch]) -> float:
    teacher, names = Teacher(job.reference), job.interface.output_names
    losses = []
    for batch in batches:
        outputs = dict(zip(names, flat(*flat.inputs(batch)), strict=True))
        losses.append(float(job.task.distillation_loss(outputs, teacher(batch).outputs, batch)))
    return sum(losses) / len(losses)


def written_and_scored(job: Job, flat: Flat, example: FeedBatch, path: Path) -> Result:
    free = {
        spec.name: {axis: f"size{axis}" for axis in spec.dynamic} for spec in job.interface.inputs
    }
    export_onnx_qcdq(
        flat,
        flat.inputs(example),
        export_path=str(path),
        input_names=flat.names,
        dynamic_axes=free,
        opset_version=17,
        dynamo=False,
    )
    rows = job.feeder(job.rows(Split.EVALUATION))
    score = score_outputs(
        outputs_of_file(path, job.reference),
        job.reference,
        job.scoring_task,
        rows,
        "rows",
        None,
        None,
    )
    return summary(path, score)


def run_case(case: str, data: Path, results: Path) -> None:
    network, bits = case.split("-")[0], int(case.split("-")[1])
    job = opened(network, data, results)
    feeder = Feeder(job.reference, job.rows(Split.TRAINING), BATCH_ROWS[network])
    # An epoch groups texts by length, so that little padding enters the statistics.
    batches = list(itertools.islice(feeder.shuffled(0), feeder.batches_per_epoch))

    def trial(method: str) -> float:
        def measure() -> Result:
            flat = fitted(job, bits, method, batches[:_TRIAL_BATCHES])
            return {"distance": distance(job, flat, batches[-_TRIAL_BATCHES:])}

        return remembered(results, f"brevitas-{case}.{method}.trial", measure)["distance"]

    best = min(METHODS, key=trial)
    path = results / f"brevitas-{case}.onnx"
    result = remembered(
        results,
        f"brevitas-{case}.{best}",
        lambda: written_and_scored(job, fitted(job, bits, best, batches), batches[0], path),
    )
    print_result(case, best, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument(
        "cases", nargs="+", choices=[f"{n}-{b}" for n in BATCH_ROWS for b in (2, 4)]
    )
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    for chosen in options.cases:
        run_case(chosen, options.data, options.results)
