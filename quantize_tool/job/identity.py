"""What must be the same for a run to go on from a saved state."""

import hashlib
from typing import Any

from quantize_tool.graph.plan import Plan
from quantize_tool.inputs import Split
from quantize_tool.inputs.datasets.source import FITTED_TOKENS
from quantize_tool.job.job import Job
from quantize_tool.job.request import Request
from quantize_tool.run import distributed


def identity_of(job: Job, plan: Plan, request: Request, is_auto: bool) -> dict[str, Any]:
    """Everything that decides the result, under the names by which a user knows it."""
    digest = hashlib.sha256()
    for tensor in job.state.values():
        digest.update(tensor.detach().contiguous().numpy().tobytes())
    settings, sources = request.settings, job.sources
    data = {split: job.data.get(split) for split in (Split.TRAINING, Split.VALIDATION)}
    return {
        "the model's checksum": digest.hexdigest()[:16],
        **{
            f"the checksum of the {split.name.lower()} data": found and found.fingerprint
            for split, found in data.items()
        },
        "the preprocessing": job.metadata["preprocessing"],
        "the input shape": [spec.shape[1:] for spec in job.interface.inputs],
        **{
            f"the scheme of layer {name}": f"{c.scheme}/{c.activations}" for name, c in plan.items()
        },
        "model_arg": sorted(sources.model_arguments),
        "label_column": sources.label_column,
        "text_column": sources.text_column,
        "target_column": sources.target_column,
        "sample_rate": sources.sample_rate,
        "decode": sources.decoder and getattr(sources.decoder.function, "__qualname__", None),
        "prompt": sources.prompt,
        "max_length": sources.max_length or FITTED_TOKENS,
        "classes": job.metadata["class_names"],
        "epochs": settings.epochs,
        "lr": settings.learning_rate,
        "batch_size": settings.batch_size,
        "seed": settings.seed,
        "precision": settings.precision,
        "accumulate": settings.accumulate,
        "max_drop": request.max_drop,
        "max_size": request.max_size and request.max_size.text,
        "packing": request.searches and request.search_packing,
        "the choice of activations": is_auto and request.target.name,
        "target": request.max_size and request.target.name,
        "the layers kept": [name for name, config in plan.items() if config.pinned],
        "task": job.task and job.task.name,
        "loss": getattr(settings.loss, "__qualname__", None),
        "metric": getattr(settings.metric, "__qualname__", None),
        "the number of processes": distributed.world_size(),
    }
