"""What a user should know about a finished run, beside its verdict."""

from quantize_tool.inputs import Split
from quantize_tool.job.fitting import Fitted
from quantize_tool.job.job import Job
from quantize_tool.job.request import Request
from quantize_tool.schemes.presets import AUTO, FLOAT
from quantize_tool.support.options import Option

_NOT_ACCURACY = "No real data was used: the figures come from {} and are not accuracy."


def closing_notes(job: Job, fitted: Fitted, request: Request) -> list[str]:
    notes, history, target = [], fitted.history, request.target
    if not job.data:
        notes.append(
            _NOT_ACCURACY.format("random inputs" if request.plain_rounding else "synthetic inputs")
        )
    if Split.TRAINING not in job.data and not request.plain_rounding:
        if job.data:
            notes.append("No real data was used for tuning, only synthetic inputs.")
        notes.append(
            "A large network can lose all its accuracy without real data. Check it with "
            f"{Option('eval_data')}, or give a hundred unlabelled rows with {Option('data')}."
        )
    if history.kept_step != len(history.losses):
        notes.append(
            f"The state after step {history.kept_step} of {len(history.losses)} scored best on "
            "the held-out rows, and was kept."
        )
    if target.is_source:
        notes.append("The score is that of the same network as an ONNX file, in onnxruntime.")
    quantization = fitted.model.quantization
    is_float = all(config.activations == FLOAT for config in quantization.plan.values())
    if is_float and target.fast_activations and not fitted.weighed_activations:
        cost = " Runtimes may then word an answer differently." if job.shipped else ""
        notes.append(f"For speed, convert with {Option('activations', AUTO)}.{cost}")
    return notes
