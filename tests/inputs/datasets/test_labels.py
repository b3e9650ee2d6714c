import pytest
import torch

from quantize_tool.inputs import DataOptions, map_labels
from quantize_tool.inputs.datasets.class_names import index_labels
from quantize_tool.inputs.datasets.labels import LabelledRows
from quantize_tool.support.batches import Batch, TensorRows, in_order
from quantize_tool.support.errors import InputError

ROWS = Batch((torch.zeros(4, 1),), {}, torch.tensor([5, 6, 7, 8]))


@pytest.mark.parametrize(
    "data",
    [
        LabelledRows(TensorRows(Batch(ROWS.args)), ROWS.labels),
        TensorRows(ROWS),
        [ROWS.select(slice(2)), ROWS.select(slice(2, None))],
    ],
)
def test_labels_are_converted_with_their_row_numbers(data):
    converted = map_labels(data, lambda labels, rows: 10 * labels + torch.tensor(rows))
    labels = torch.cat([batch.labels for batch in in_order(converted, 3)])
    assert labels.tolist() == [50, 61, 72, 83]


def test_every_label_of_a_file_is_converted_before_training(data_from):
    torch.save((torch.zeros(1000, 2), torch.zeros(1000)), "d.pt")
    seen = []
    map_labels(data_from("d.pt").data, lambda labels, rows: seen.extend(rows))
    assert seen == list(range(1000))


def test_unlabelled_data_is_left_alone():
    rows = TensorRows(Batch(ROWS.args))
    assert map_labels(rows, None) is rows


NAMES = [
    *("n02012849 crane", "n02113186 Cardigan, Cardigan Welsh corgi", "n02963159 cardigan"),
    *("n03126707 crane", "n03494278 harmonica, mouth organ, harp", "n03495258 harp"),
]


def indices_of(labels, names, outputs=None):
    options = DataOptions(class_names=names, outputs=outputs)
    return index_labels(labels, options, "set", print)[0].tolist()


def test_a_class_goes_by_its_own_name_before_anothers_synonym():
    found = ["harp", "Harp", "cardigan", "Cardigan", "mouth_organ", "n03126707"]
    assert indices_of(found, NAMES) == [5, 5, 2, 1, 4, 3]
    with pytest.raises(InputError, match=r"'crane' in set may be class 0 .* or 3"):
        indices_of(["crane"], NAMES)


def test_wordnet_ids_for_a_model_that_does_not_know_them():
    weights = pytest.importorskip("torchvision.models").ResNet18_Weights.DEFAULT
    found = ["n01440764", "n02102040", "n02979186"]
    for names, outputs in ((weights.meta["categories"], None), (None, 1000)):
        assert indices_of(found, names, outputs) == [0, 217, 482]
    assert indices_of(found, None, 3) == [0, 1, 2]
