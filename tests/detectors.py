"""Small detectors, and pictures of rectangles with their boxes in each format."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = ["red", "green"]
STRIDE = 8


def scenes(count, sizes=((64, 64),), seed=0):
    """Each is a picture, and (class, left, top, right, bottom) for a square or two in it."""
    chance, found = np.random.default_rng(seed), []
    for number in range(count):
        height, width = sizes[number % len(sizes)]
        pixels, boxes = chance.integers(0, 40, (height, width, 3), np.uint8), []
        for half in range(1 + number % 2):
            label, side = int(chance.integers(2)), int(chance.integers(14, 22))
            left = half * width // 2 + int(chance.integers(1, width // 2 - side))
            top = int(chance.integers(1, height - side))
            pixels[top : top + side, left : left + side, label] = 255
            boxes.append((label, left, top, left + side, top + side))
        found.append((Image.fromarray(pixels), boxes))
    return found


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def save_images(folder, pictures):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (image, _) in enumerate(pictures):
        image.save(Path(folder) / f"{number:03}.png")


def save_coco(file, images, pictures):
    save_images(images, pictures)
    boxes = [(number, box) for number, (_, each) in enumerate(pictures) for box in each]
    content = {
        "images": [
            {"id": n + 10, "file_name": f"{n:03}.png", "width": x.width, "height": x.height}
            for n, (x, _) in enumerate(pictures)
        ],
        "annotations": [
            {"id": at + 1, "image_id": n + 10, "category_id": 3 + 7 * label}
            | {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0}
            for at, (n, (label, left, top, right, bottom)) in enumerate(boxes)
        ],
        "categories": [{"id": 3 + 7 * label, "name": name} for label, name in enumerate(COLOURS)],
    }
    _write(Path(file), json.dumps(content, indent=1))


def save_voc(folder, images, pictures, first=1):
    save_images(images, pictures)
    for number, (image, boxes) in enumerate(pictures):
        things = "".join(
            f"  <object><name>{COLOURS[label]}</name><difficult>0</difficult><bndbox>"
            f"<xmin>{left + first}</xmin><ymin>{top + first}</ymin><xmax>{right}</xmax>"
            f"<ymax>{bottom}</ymax></bndbox></object>\n"
            for label, left, top, right, bottom in boxes
        )
        size = f"  <size><width>{image.width}</width><height>{image.height}</height></size>\n"
        _write(Path(folder) / f"{number:03}.xml", f"<annotation>\n{size}{things}</annotation>\n")


def save_yolo(folder, images, pictures):
    save_images(images, pictures)
    for number, (image, boxes) in enumerate(pictures):
        width, height = image.size
        lines = (
            f"{label} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
            f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f}\n"
            for label, x0, y0, x1, y1 in boxes
        )
        _write(Path(folder) / f"{number:03}.txt", "".join(lines))


class Grid(nn.Module):
    """For each cell, a logit for each colour and the distances to a box's edges, in cells."""

    def __init__(self):
        super().__init__()
        steps = [(3, 2), (16, 2), (16, 2), (16, 1), (16, 1)]
        layers = ((nn.Conv2d(width, 16, 3, stride, 1), nn.ReLU()) for width, stride in steps)
        self.body = nn.Sequential(*(layer for pair in layers for layer in pair))
        self.scores, self.edges = nn.Conv2d(16, 2, 1), nn.Conv2d(16, 4, 1)

    def forward(self, x):
        x = self.body(4 * x)
        return {"scores": self.scores(x) - 2, "edges": self.edges(x) + 1}


def _centres(height, width):
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return (torch.stack([x, y, x, y]) + 0.5) * STRIDE


_WAYS = torch.tensor([-1, -1, 1, 1]).view(4, 1, 1) * STRIDE


def decode(outputs, size):
    from torchvision.ops import batched_nms

    corners = _centres(*outputs["edges"].shape[2:]) + _WAYS * outputs["edges"]
    found = []
    for boxes, logits in zip(corners.flatten(2).mT, outputs["scores"].flatten(2), strict=True):
        scores, labels = logits.sigmoid().max(0)
        kept = batched_nms(boxes, scores, labels, 0.3)
        kept = kept[scores[kept] > 0.02]
        found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return found


def as_tensor(pictures):
    return torch.from_numpy(np.stack([image for image, _ in pictures])).permute(0, 3, 1, 2) / 255


def trained_grid(steps=250):
    torch.manual_seed(0)
    pictures, model, centres = scenes(256, seed=1), Grid(), _centres(8, 8)
    x, marks, edges = as_tensor(pictures), torch.zeros(256, 2, 8, 8), torch.zeros(256, 4, 8, 8)
    for row, (_, boxes) in enumerate(pictures):
        for label, *corners in boxes:
            distances = (torch.tensor(corners).view(4, 1, 1) - centres) / _WAYS
            inside = distances.amin(0) > 0.25
            marks[row, label][inside], edges[row][:, inside] = 1, distances[:, inside]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        rows = torch.randint(256, (16,))
        found = model(x[rows])
        loss = nn.functional.binary_cross_entropy_with_logits(found["scores"], marks[rows])
        loss += 2 * ((found["edges"] - edges[rows]).abs() * marks[rows].amax(1, True)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()


def detr(shortest_edge=48, longest_edge=80):
    """A random DETR that finds something, and its processor."""
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", out_indices=[1]
    )
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=16,
        num_queries=6,
        init_std=0.4,
        id2label=dict(enumerate(COLOURS)),
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in layers.items()},
    )
    model = transformers.DetrForObjectDetection(config).eval()
    model.class_labels_classifier.bias.data[-1] = -4
    size = {"shortest_edge": shortest_edge, "longest_edge": longest_edge}
    return model, transformers.DetrImageProcessor(size=size)
