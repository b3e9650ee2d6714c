"""Decide how a job's pixels are scaled, from what the check of them finds."""

from quantize_tool.job.job import Job
from quantize_tool.job.norm_evidence import FirstNorm
from quantize_tool.job.pixel_check import RAW, PixelCheck, Scaling
from quantize_tool.job.task_choice import spaced_sample
from quantize_tool.support.batches import Data
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener


def better_scaling(job: Job, listener: Listener) -> Scaling | None:
    """The scaling to read the pixels with instead. Stops if theirs is wrong and none is certain."""
    sources, task, specs = job.sources, job.scoring_task, job.interface.inputs
    if task is None or len(specs) != 1 or not job.interface.is_batch_first:
        return None
    reference, config = job.reference, job.loaded.preprocessing
    is_stated = sources.mean is not None or sources.std is not None or config is not None
    norm = FirstNorm.of(reference, job.loaded.module)
    checked: set[tuple[Scaling, bool]] = set()
    for split, found in job.data.items():
        if (read := found.preprocessing) is not None:
            applied, channels = Scaling(read.mean, read.std, read.bgr), read.channels or 1
        elif is_stated or norm is None or not (stored := _stored_pixels(job, found.data)):
            continue
        else:
            applied, channels = stored
        has_labels = job.feeder(found.data).first.labels is not None
        if checked & {(applied, True), (applied, has_labels)}:
            continue
        knows_order = read is None or config is not None or sources.channel_order is not None
        check = PixelCheck(
            reference, task, norm, found.data, applied, channels, is_stated, knows_order
        )
        finding, is_first = check.finding(by_norm_alone=read is None), not checked
        checked.add((applied, has_labels))
        if finding is None:
            continue
        name, best = sources.data_name(split), finding.certain
        doubt = f"The pixels of {name} are not as in the model's training: {finding.evidence}."
        keeps_scale = best and (best.mean, best.std) == (applied.mean, applied.std)
        # Later rows are for choosing and scoring, and must not decide what is fitted.
        if best and read and is_first and (keeps_scale or not is_stated):
            listener.note(f"{doubt} They are read again, as with {best.as_options}.")
            return best
        fits = " or ".join(scaling.as_options for scaling in finding.better[:3])
        if not finding.is_strong and (is_stated or not is_first):
            listener.note(f"{name} is unlike the training data, or wrongly scaled: {fits} fits.")
            continue
        raise InputError(
            f"{doubt} Give the preprocessing of training. What fits these rows is {fits}."
            + " Floats from a Dataset are used as they are, so do it there." * (read is None)
            + f" To keep them as they are, give {applied.as_options}." * (not is_stated)
        )
    return None


def _stored_pixels(job: Job, data: Data) -> tuple[Scaling, int] | None:
    """The scaling and the channels of floats that were taken as ready, if they look like pixels."""
    (x,) = spaced_sample(job.reference, data, "The data").feed.values()
    if x.ndim != 4 or x.shape[1] not in (1, 3) or not x.is_floating_point() or x.min() < 0:
        return None
    is_raw = 1 < x.max() <= 255 and not (x % 1).any()
    return (RAW if is_raw else Scaling(), x.shape[1]) if is_raw or x.max() <= 1 else None
