"""Networks as people write them. Each is compared with PyTorch, and run under the sanitizers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.slow


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding="same", groups=8)
        self.squeeze, self.excite = nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1)
        self.kept, self.up = nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2)
        self.groups, self.head = nn.GroupNorm(2, 4), nn.Linear(16 * 2 * 2 + 3, 5)

    def forward(self, image, extra):
        x = self.norm(F.relu(F.max_pool2d(self.stem(F.pad(image, (1, 1, 2, 0), "reflect")), 2)))
        y = F.silu(self.depthwise(x))
        y = y * F.hardsigmoid(self.excite(self.squeeze(F.adaptive_avg_pool2d(y, 1)).relu()))
        y = F.avg_pool2d(torch.cat([x, F.leaky_relu(self.kept(y) + x)], 1), 3, 2, 1)
        scores = self.head(torch.cat([y.view(y.size(0), -1), extra], 1))
        return scores.softmax(1), scores.argmax(1), self.groups(self.up(x))


def test_an_image_model_with_two_inputs_and_three_outputs(checked):
    feed = {"image": torch.randn(3, 3, 8, 8), "extra": torch.randn(3, 3)}
    code = checked(Vision(), feed, scheme="ttq", activations="int8", keep=["kept=float"])
    assert (
        "void net_run(const float *input_image, const float *input_extra, float *output_0, "
        "float *output_1, float *output_2);"
    ) in code.header
    assert "#define NET_OUTPUT_2_SHAPE {1, 4, 8, 8}" in code.header


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(20, 6), nn.LayerNorm(8)
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.rnn, self.cell = nn.RNN(8, 3, batch_first=True, bias=False), nn.GRUCell(3, 4)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(ids), lengths, True, False)
        packed, (_, cells) = self.lstm(packed)
        x = self.norm(nn.utils.rnn.pad_packed_sequence(packed, True, total_length=7)[0])
        x = self.rnn(self.attention(x, x, x, key_padding_mask=ids == 0)[0])[0]
        return self.cell(x[torch.arange(x.shape[0]), lengths - 1]), cells[-2:].sum(0)


def test_a_text_model_keeps_recurrent_weights_packed(checked):
    feed = {"ids": torch.randint(6, (3, 7)), "lengths": torch.tensor([3, 7, 1])}
    code = checked(Text(), feed, scheme="twn", quantize_all=True)
    assert code.source.count("qt_look_up(matrix") == 1
    assert ".rows = floats" not in code.source


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 96, 3), nn.Conv1d(96, 16, 1)
        self.gru, self.head = nn.GRU(4, 32, batch_first=True), nn.Linear(16 + 32, 3)

    def forward(self, x):
        pooled = self.second(F.hardswish(self.first(x))).relu().mean(2)
        return self.head(torch.cat([pooled, self.gru(x.transpose(1, 2))[0][:, -1]], 1))


def test_only_bytes_are_stored_between_layers_and_only_the_last_step(checked):
    code = checked(Listener(), {"x": torch.randn(3, 4, 16)}, scheme="tnn")
    # The first layer's levels, and less than the second's floats would add.
    assert 96 * 14 < code.ram_bytes < 96 * 14 + 16 * 14 * 4
    assert ".first_kept = 15," in code.source


class Operators(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv2d(2, 4, 1), nn.Linear(5, 5, bias=False)

    def forward(self, x):
        y = self.conv(x)
        assigned = y.clone()
        assigned[:, 1:3] = y[:, :2].flip(2)
        return (
            F.elu(y) + F.selu(y) + F.mish(y) + F.softplus(y) + F.gelu(y, approximate="tanh"),
            torch.where((y > 0) & ~(y > 1), y.clamp(max=0.5), y % 0.7) + (y * 3).long(),
            assigned.tril().repeat(1, 1, 1, 2),
            F.pixel_shuffle(F.pad(y, (1, -1, 2, 0), value=3.0), 2),
            F.avg_pool2d(y, 2, 2, 1, ceil_mode=True)
            + F.avg_pool2d(y, 3, 2, 1, True, False)[..., :3],
            F.max_pool2d(y, 2, 1, dilation=2),
            F.interpolate(y, scale_factor=1.5) + F.interpolate(y, (6, 7), mode="bilinear"),
            y.logsumexp(1) + y.norm(dim=1) + y.cumsum(2).amin(1),
            y.scatter_add(1, y.topk(2, 1).indices, y[:, [3, 0]]),
            torch.einsum("bchw,bdhw->bdc", y, y) + F.one_hot(y.mean(3).argmax(2), 4),
            self.table(y) + self.table.weight[1:].tanh(),
        )


def test_other_operators(checked):
    checked(Operators(), {"x": torch.randn(3, 2, 4, 5)}, scheme="int4", quantize_all=True)
