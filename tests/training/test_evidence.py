import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quantize_tool as qt
from quantize_tool.support.batches import FeedBatch
from quantize_tool.training.evidence import mean_loss, mirrors_help


def test_the_teacher_is_kept_while_it_is_right_and_dropped_where_labels_know_more():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    )
    x = torch.randn(4400, 8)
    with torch.no_grad():
        model[4].bias -= model(x).mean(0)
        model[4].weight *= 50
        model[4].bias *= 50
    shares = []
    for labels in (model(x).argmax(1), (x[:, 0] > 0).long()):
        loader = DataLoader(TensorDataset(x, labels), 64)
        history = qt.finetune(qt.convert(model, (x[:8],)), loader, model, epochs=1, lr=0.003)
        shares.append(history.teacher_shares[-1])
    assert shares[0] > 0.8 and shares[1] == 0


def test_mirrors_are_used_only_where_the_float_model_and_the_data_have_no_side():
    torch.manual_seed(0)
    noise = torch.randn(64, 1, 8, 8)

    def helps(read, images=noise):
        batches = [FeedBatch({"x": images}, (read(images) > 0).long())]

        def loss(batch):
            logits = 5 * read(batch.feed["x"])
            return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.float())

        return mirrors_help(loss, mean_loss(loss, batches), batches)

    def top_row(x):
        return x[:, 0, 0].sum(1)

    assert helps(top_row) and not helps(lambda x: x[:, 0, :, 0].sum(1))
    assert not helps(top_row, noise + torch.linspace(-0.5, 0.5, 8))
