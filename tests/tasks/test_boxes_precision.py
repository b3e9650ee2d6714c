import contextlib
import io

import numpy as np
import pytest
import torch

from quantize_tool.tasks.boxes_precision import mean_average_precision, precision_at_half, record_of


def made_up_image(chance, copies):
    """Labels with crowds, and boxes near them or anywhere, with many equal scores."""
    count = chance.integers(0, 7)
    starts = chance.integers(0, 40, (count, 2))
    corners = np.hstack([starts, starts + chance.integers(4, 40, (count, 2))])
    wanted = np.column_stack([corners, chance.integers(0, 4, count), chance.random(count) < 0.2])
    found = wanted.repeat(chance.integers(0, copies, count), 0).astype(float)
    found[:, :4] += chance.integers(-2, 3, (len(found), 4))
    found[:, 4] = np.where(chance.random(len(found)) < 0.2, 4, found[:, 4])
    found[:, 5] = chance.integers(1, 32, len(found)) / 32
    found = found[np.argsort(-found[:, 5], kind="stable")][:300]
    return torch.tensor(found).float(), torch.tensor(wanted).float()


def by_pycocotools(images):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entries(side, last):
        return [
            {"image_id": number, "category_id": int(label), last: value}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            for number, image in enumerate(images)
            for x0, y0, x1, y1, label, value in image[side].tolist()
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in range(len(images))],
            "categories": [{"id": number} for number in range(5)],
            "annotations": [each | {"id": n} for n, each in enumerate(entries(1, "iscrowd"), 1)],
        }
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(entries(0, "score")), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return 100 * scoring.stats[:2]


@pytest.mark.parametrize(("seed", "copies"), [(0, 3), (1, 3), (2, 6), (3, 200)])
def test_it_equals_pycocotools(seed, copies):
    pytest.importorskip("pycocotools")
    chance = np.random.default_rng(seed)
    images = [made_up_image(chance, copies) for _ in range(25)]
    records = torch.stack([record_of(*image) for image in images])
    found = [mean_average_precision(records), precision_at_half(records)]
    assert found == pytest.approx(by_pycocotools(images), abs=1e-9)
    assert 1 < found[0] < found[1] < 99


def test_finding_nothing_scores_zero_and_wanting_nothing_has_no_score():
    nothing, one = torch.zeros(0, 6), torch.tensor([[0.0, 0, 9, 9, 2, 0]])
    assert mean_average_precision(record_of(nothing, one)[None]) == 0
    assert np.isnan(mean_average_precision(record_of(one, nothing)[None]))
