"""NNCodec without training: python -m benchmarks.accuracy.neural_codec DATA RESULTS CASE...

A case is a model and a size, such as resnet18-2.9MB or minilm-8MB. The models, rows and scoring are
those of `pretrained`. The size is the bitstream's, which holds no graph, and the score is that of
the decoded weights. The encoder uses dependent quantization, weighs bits against error, and folds
BatchNorm. A trial on unlabelled rows chooses how the tensors share the bits, mostly among rules of
ours; a case that ends in -opt_qp takes NNCodec's own. Its tools that train or search on labelled
rows (lsa, fine_tune, ioq) are not used.

NNCodec asks for NumPy 1 but runs with 2, so install it without its dependencies:

    pip install --no-deps nncodec==2.1.3
    pip install h5py opencv-python-headless pandas scikit-learn
"""

import argparse
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nncodec import nnc
from nncodec.framework.pytorch_model import PytorchModel
from torch import nn

from benchmarks.accuracy.peer_cases import opened, print_result, summary
from benchmarks.accuracy.runs import Result, remembered
from quantize_tool.graph.model import float_view
from quantize_tool.inputs import Split
from quantize_tool.job.job import Job
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.scoring import Score, score
from quantize_tool.training.teacher import Teacher

Weights = dict[str, np.ndarray]
#: By name, the power of a tensor's size that its step grows with. opt_qp is NNCodec's own rule.
SHARINGS = {
    "one-qp": 0,
    "opt_qp": 0,
    "size^0.125": 0.125,
    "size^0.25": 0.25,
    "size^0.5": 0.5,
    "size^0.75": 0.75,
}
TRIAL_ROWS = {"resnet18": 32, "minilm": 128}
#: The step doubles every 2**5 of qp. The default, 2**2, gives sizes a quarter bit a weight apart.
_DENSITY = 5
_OCTAVE = 2**_DENSITY
#: Vectors get a step of 2**-14, and take about two bytes a value.
_VECTOR_QP, _VECTOR_BYTES = -14 * _OCTAVE, 2
_SAMPLE_STRIDE = 16
#: Trials round plainly, which is many times faster.
_TRIAL = {"use_dq": False, "param_opt": False}
#: Trials within this ratio of the best are settled by their real bitstreams.
_TIE = 1.05
#: On a sample of weights, this lambda left less error for the bits than the default of 0.
_FINAL = {"use_dq": True, "lambda_scale": 0.5}


class Codec:
    """NNCodec on one model's weights."""

    def __init__(self, model: nn.Module) -> None:
        reader = PytorchModel()
        self.weights: Weights = reader.init_model_from_dict(model.state_dict())
        self.matrices = {name: x for name, x in self.weights.items() if x.ndim > 1}
        # Without BatchNorm there is nothing to fold, and blocks would give LayerNorm a coarse step.
        norms = reader.get_torch_bn_info(model)
        self.blocks = None
        if any(norms.values()):
            self.blocks = reader.guess_block_id_and_param_type(self.weights, norms)

    def compress(self, weights: Weights, sharing: str, qp: int, **tools: Any) -> Any:
        largest = max(x.size for x in self.matrices.values())
        steps = {
            name: qp + round(_OCTAVE * SHARINGS[sharing] * math.log2(x.size / largest))
            for name, x in self.matrices.items()
        }
        return nnc.compress(
            weights,
            bitstream_path=None,
            return_bitstream=True,
            qp_density=_DENSITY,
            qp_per_tensor=steps,
            nonweight_qp=_VECTOR_QP,
            opt_qp=sharing == "opt_qp",
            **tools,
        )

    def qp_for(self, size: float, sharing: str, qp: int, **tools: Any) -> int:
        """Predicted from some rows of each matrix: halving the step costs about a bit a weight."""
        sample = {name: x[::_SAMPLE_STRIDE].copy() for name, x in self.matrices.items()}
        count = sum(x.size for x in self.matrices.values())
        sampled = sum(x.size for x in sample.values())
        vectors = sum(x.size for x in self.weights.values()) - count
        # Folding leaves two of BatchNorm's four vectors.
        wanted = 8 * (size - _VECTOR_BYTES * vectors / (2 if self.blocks else 1)) / count
        for _ in range(8):
            bits = 8 * len(self.compress(sample, sharing, qp, **tools)) / sampled
            qp += (change := round(_OCTAVE * (bits - wanted)))
            if abs(change) <= 1:
                break
        return qp

    def encoded(self, sharing: str, qp: int) -> bytearray:
        folding = {"bnf": True, "block_id_and_param_type": self.blocks} if self.blocks else {}
        return self.compress(self.weights, sharing, qp, **_FINAL, **folding)

    def decoded(self, path: Path) -> Weights:
        found: Weights = nnc.decompress(str(path))
        if self.blocks is None:
            return found
        # The bitstream names a folded BatchNorm's scale and shift after the convolution.
        kinds, blocks = self.blocks["parameter_type"], self.blocks["block_identifier"]
        owners = {blocks[name]: name for name in self.matrices}
        for name in [name for name, kind in kinds.items() if kind.startswith("bn.")]:
            scale, shift = (found[owners[blocks[name]] + end] for end in ("_scaling", ".bias"))
            found[name] = {
                "bn.gamma": scale,
                "bn.beta": shift,
                "bn.mean": np.zeros_like(scale),
                "bn.var": np.full_like(scale, 1 - 1e-5),
            }[kinds[name]]
        return {name: found[name] for name in self.weights}


class Scorer:
    """Scores weights on some rows, which the float model runs on only once."""

    def __init__(self, job: Job, batches: Iterable[FeedBatch]) -> None:
        self.job, self.batches = job, list(batches)
        teacher = Teacher(job.reference)
        self.targets = {id(batch): teacher(batch).outputs for batch in self.batches}

    def __call__(self, weights: Mapping[str, np.ndarray]) -> Score:
        job = self.job
        assert weights.keys() <= job.state.keys()
        state = job.state | {name: torch.from_numpy(x) for name, x in weights.items()}
        model = Teacher(float_view(job.captured, state))
        return score(
            job.scoring_task,
            self.batches,
            lambda batch: model(batch).outputs,
            lambda batch: self.targets[id(batch)],
        )


def run_network(network: str, cases: Iterable[str], data: Path, results: Path) -> None:
    job = opened(network, data, results)
    codec = Codec(job.loaded.module)
    unlabelled = Scorer(job, job.feeder(job.rows(Split.TRAINING)).draw(TRIAL_ROWS[network], 0))
    scored = Scorer(job, job.feeder(job.rows(Split.EVALUATION)))
    for case in cases:
        run_case(case, codec, unlabelled, scored, results)


def run_case(case: str, codec: Codec, unlabelled: Scorer, scored: Scorer, results: Path) -> None:
    _, megabytes, *forced = case.split("-")
    size = 1e6 * float(megabytes.removesuffix("MB"))

    def trial(sharing: str) -> Result:
        def measure() -> Result:
            qp = codec.qp_for(size, sharing, -5 * _OCTAVE, **_TRIAL)
            weights = codec.compress(codec.matrices, sharing, qp, quantize_only=True, **_TRIAL)
            return {"qp": qp, "distance": unlabelled(weights).distillation_loss}

        return remembered(results, f"nncodec-{case}.{sharing}.trial", measure)

    def written(sharing: str) -> Path:
        path = results / f"nncodec-{case}.{sharing}.nnc"
        if not path.exists():
            # Dependent quantization takes about as many bits at half the step.
            qp = codec.qp_for(size, sharing, trial(sharing)["qp"] - _OCTAVE, **_FINAL)
            path.write_bytes(codec.encoded(sharing, qp))
        return path

    distances = {sharing: trial(sharing)["distance"] for sharing in forced or SHARINGS}
    close = [name for name, x in distances.items() if x <= _TIE * min(distances.values())]
    best = close[0]
    if len(close) > 1:
        best = min(close, key=lambda x: unlabelled(codec.decoded(written(x))).distillation_loss)

    def measure() -> Result:
        path = written(best)
        return summary(path, scored(codec.decoded(path)))

    print_result(case, best, remembered(results, f"nncodec-{case}.{best}", measure))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    sizes = {"resnet18": (2.9, 4.7, 7), "minilm": (5.4, 8, 12)}
    known = [f"{n}-{s}MB{end}" for n in sizes for s in sizes[n] for end in ("", "-opt_qp")]
    parser.add_argument("cases", nargs="+", choices=known)
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    for model_name in sizes:
        if chosen := [case for case in options.cases if case.startswith(model_name)]:
            run_network(model_name, chosen, options.data, options.results)
