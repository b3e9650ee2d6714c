import pytest
import torch

from quantize_tool.inputs import conform_labels
from quantize_tool.inputs.datasets.labels import LabelledRows
from quantize_tool.support.batches import Batch, TensorRows, in_order
from quantize_tool.support.errors import InputError

CLASSES = torch.tensor([2, 0, 1, 2])
TARGETS = torch.rand(4, 3)
MASKS = torch.randint(3, (4, 5, 6))


@pytest.fixture(params=["held apart", "random access", "stream"])
def conformed(request):
    def conform(labels, output_shape):
        everything = Batch((torch.zeros(len(labels), 1),), {}, labels)
        data = {
            "held apart": LabelledRows(TensorRows(Batch(everything.args)), labels),
            "random access": TensorRows(everything),
            "stream": [everything.select(slice(2)), everything.select(slice(2, None))],
        }[request.param]
        batches = in_order(conform_labels(data, output_shape, "d.npz"), 3)
        return torch.cat([batch.labels for batch in batches])

    return conform


@pytest.mark.parametrize(
    ("labels", "output_shape", "expected"),
    [
        (CLASSES, (3,), CLASSES),
        (CLASSES.float()[:, None], (3,), CLASSES),
        (torch.eye(3)[CLASSES], (3,), CLASSES),
        (torch.eye(3).long()[CLASSES], (3,), CLASSES),
        (TARGETS, (3,), TARGETS),
        (CLASSES, (1,), CLASSES.float()[:, None]),
        (TARGETS[:, :1], (), TARGETS[:, 0]),
        (MASKS[:, None].float(), (3, 5, 6), MASKS),
        (torch.tensor([[1, -100]] * 4), (16, 3), torch.tensor([[1, -100]] * 4)),
    ],
)
def test_labels_take_the_form_that_the_output_implies(conformed, labels, output_shape, expected):
    torch.testing.assert_close(conformed(labels, output_shape), expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (torch.tensor([1, 2, 1, 3]), r"Row 3 of d\.npz has the label 3.*0 to 2\. Subtract 1"),
        (torch.tensor([0, 1, -1, 0]), "Row 2 .* label -1"),
        (torch.tensor([0, 1.5, 1, 0]), r"Row 1 .* label 1\.5"),
        (torch.eye(4), r"shape \(4,\).*shape \(3,\)"),
    ],
)
def test_labels_that_do_not_fit(conformed, labels, message):
    with pytest.raises(InputError, match=message):
        conformed(labels, (3,))


def test_one_bad_label_among_many_is_found_before_training(data_from):
    labels = torch.zeros(1000)
    labels[777] = 9
    torch.save((torch.zeros(1000, 2), labels), "d.pt")
    with pytest.raises(InputError, match="Row 777"):
        conform_labels(data_from("d.pt").data, (3,), "d.pt")


def test_unlabelled_data_is_left_alone():
    rows = TensorRows(Batch((TARGETS,)))
    assert conform_labels(rows, (3,), "d.npz") is rows
