"""Each kind of layer converts, trains and exports. An export is slow, so a model holds several."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import quantize_tool as qt
from tests.conversion_checks import Net, check_conversion, free_axes, quantized_layers, stored


def kinds(path):
    return {layer.name: layer.kind for layer in qt.read_layers(path)}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("scheme", ["ttq", "xnor"])
def test_convolutions(path, scheme):
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(8, 8, (3, 2), padding="same", groups=2),
        nn.Conv2d(8, 16, 3, padding=2, dilation=2, groups=8, padding_mode="circular"),
        nn.Conv2d(16, 6, 3, stride=(2, 1), padding=1, padding_mode="replicate", bias=False),
        nn.Conv2d(6, 6, 2, padding="valid"),
    )
    model = Net(
        lambda m, x: (m.line(m.layers(x).flatten(2)), m.volume(x[:, None])),
        layers=layers,
        line=nn.Conv1d(6, 4, 4, padding="same", dilation=3),
        volume=nn.Conv3d(1, 5, (2, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1)),
    )
    check_conversion(model, (torch.randn(1, 3, 10, 10),), path, scheme)
    expected = {f"layers.{index}": "Conv2d" for index in range(5)}
    assert kinds(path) == expected | {"line": "Conv1d", "volume": "Conv3d"}
    assert free_axes(path) == [[0, 2, 3]]


@pytest.mark.slow
def test_transposed_convolutions(path):
    def forward(m, x):
        up = m.up(m.down(x).relu(), output_size=x.shape[2:])
        return m.line(up.flatten(2)), m.volume(up[:, None])

    model = Net(
        forward,
        down=nn.Conv2d(3, 8, 3, 2, 1),
        up=nn.ConvTranspose2d(8, 6, 3, 2, 1, groups=2),
        line=nn.ConvTranspose1d(6, 4, 3, 2, dilation=2, output_padding=1),
        volume=nn.ConvTranspose3d(1, 3, 2),
    )
    converted = check_conversion(model, (torch.randn(2, 3, 8, 8),), path, "tnn")
    assert quantized_layers(converted) == {"down", "up", "line", "volume"}
    assert converted.quantization.sites["line"].channels == 4


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_linear_in_all_its_forms(path):
    def forward(m, x):
        x = F.conv1d(input=x, weight=m.kernel, bias=None, padding=1)
        x = F.linear(weight=m.functional, input=m.subclass(x))
        x = (x @ m.right) @ m.transposed.T
        x = torch.addmm(m.shift, x.flatten(0, 1), m.gpt).unflatten(0, (-1, 4))
        return m.left @ x

    shapes = {"kernel": (4, 3, 3), "functional": (9, 8), "right": (9, 7), "transposed": (6, 7)}
    shapes |= {"gpt": (6, 11), "left": (5, 4), "shift": (11,)}
    weights = {name: nn.Parameter(torch.randn(shape) / 3) for name, shape in shapes.items()}
    model = Net(forward, subclass=Doubling(10, 8), **weights)
    converted = check_conversion(model, (torch.randn(2, 3, 10),), path, "bitnet")
    channels = {name: site.channels for name, site in converted.quantization.sites.items()}
    assert channels == {
        **{"kernel": 4, "subclass": 8, "functional": 9, "right": 7},
        **{"transposed": 6, "gpt": 11, "left": 5},
    }
    assert list(kinds(path).values()) == ["Conv1d", *["Linear"] * 5, "Weight"]


@pytest.mark.slow
def test_attention(path):
    def forward(m, x, memory, padding):
        x = m.encoder(x, src_key_padding_mask=padding)
        x = m.cross(x, memory, memory)[0]
        return m.narrow(x, memory[..., :6], memory[..., :5], need_weights=False)[0]

    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    model = Net(
        forward,
        encoder=nn.TransformerEncoder(layer, 1),
        cross=nn.MultiheadAttention(16, 2, batch_first=True),
        narrow=nn.MultiheadAttention(16, 2, kdim=6, vdim=5, batch_first=True),
    )
    padding = torch.arange(7) >= torch.tensor([[7], [4], [5]])
    example = torch.randn(3, 7, 16), torch.randn(3, 4, 16), padding
    converted = check_conversion(model, example, path)
    assert len(quantized_layers(converted)) == 10
    assert not converted.quantization.capture.left_alone
    assert set(kinds(path).values()) == {"Linear"}
    assert free_axes(path) == [[0, 1]] * 3


def test_recurrent_layers(path):
    model = Net(
        lambda m, ids: (first := m.lstm(m.table(ids)), m.plain(m.gru(first[0])[0])),
        table=nn.Embedding(30, 7, padding_idx=0),
        lstm=nn.LSTM(7, 6, num_layers=2, bidirectional=True, batch_first=True),
        gru=nn.GRU(12, 5, batch_first=True),
        plain=nn.RNN(5, 4, nonlinearity="relu", bias=False, batch_first=True, bidirectional=True),
    )
    converted = check_conversion(model, (torch.randint(30, (1, 9)),), path)
    assert len(quantized_layers(converted)) == 1 + 8 + 2 + 4
    assert free_axes(path) == [[0, 1]]


@pytest.mark.slow
def test_recurrent_cells(path):
    def forward(m, x):
        state, hidden, plain = None, None, None
        outputs = x.new_zeros(x.shape[0], x.shape[1], 4)
        for step in range(x.shape[1]):
            state = m.lstm(x[:, step], state)
            hidden = m.gru(state[0], hidden)
            outputs[:, step] = plain = m.plain(hidden, plain)
        return outputs

    model = Net(forward, lstm=nn.LSTMCell(7, 6), gru=nn.GRUCell(6, 5), plain=nn.RNNCell(5, 4))
    converted = check_conversion(model, (torch.randn(4, 3, 7),), path, "binary")
    assert len(quantized_layers(converted)) == len(kinds(path)) == 6
    assert not converted.quantization.capture.unreached


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_lstm_with_a_projection(path):
    model = Net(
        lambda m, x: m.lstm(m.plain(x)[0]),
        plain=nn.RNN(7, 6, batch_first=True),
        lstm=nn.LSTM(6, 8, proj_size=5, bidirectional=True, batch_first=True),
    )
    assert len(quantized_layers(check_conversion(model, (torch.randn(2, 3, 7),), path))) == 8


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_and_spectral_norm(path):
    model = Net(
        lambda m, x: m.layers(m.layers[1](x)),
        layers=nn.Sequential(
            nn.utils.weight_norm(nn.Conv1d(6, 6, 3, padding=1)),
            parametrizations.weight_norm(nn.Conv1d(6, 6, 3, padding=1)),
            nn.utils.spectral_norm(nn.Linear(9, 8)),
            parametrizations.spectral_norm(nn.Linear(8, 7)),
        ),
    )
    example = (torch.randn(2, 6, 9),)
    model(*example)
    converted = check_conversion(model, example, path, modes_agree=False)
    assert quantized_layers(converted) == {f"layers.{index}" for index in range(4)}
    assert converted.get_parameter("layers.0.weight_g").grad.abs().sum() > 0
    assert not converted.quantization.capture.notes
    before = converted.get_buffer("layers.2.weight_u").clone()
    converted.train()(*example)
    assert not torch.equal(converted.get_buffer("layers.2.weight_u"), before)


def test_tied_weights_are_stored_once(path):
    def forward(m, ids):
        hidden = m.table(ids) + m.positions(torch.arange(5))
        hidden = F.linear(m.encode(hidden).relu(), m.encode.weight.t())
        return m.head(hidden)

    model = Net(
        forward,
        table=nn.Embedding(30, 12),
        positions=nn.Embedding(5, 12),
        encode=nn.Linear(12, 7),
        head=nn.Linear(12, 30, bias=False),
    )
    model.head.weight = model.table.weight
    converted = check_conversion(model, (torch.randint(30, (2, 5)),), path)
    assert quantized_layers(converted) == {"table", "positions", "encode"}
    assert len(stored(path, onnx.TensorProto.UINT8)) == 3
    assert "head.weight" not in converted.state_dict()


def test_blocks_that_hide_layers(path):
    def forward(m, x):
        m.clamped.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            m.limited.weight.clamp_(-0.2, 0.2)
        with torch.autocast("cpu", enabled=False):
            x = m.clamped(x.float())
        x = torch.utils.checkpoint.checkpoint(m.limited, x, use_reentrant=False)
        return F.linear(x, m.base + m.up @ m.down)

    shapes = {"base": (6, 7), "up": (6, 2), "down": (2, 7)}
    weights = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    model = Net(forward, clamped=nn.Linear(9, 8), limited=nn.Linear(8, 7), **weights)
    converted = check_conversion(model, (torch.randn(2, 9),), path)
    assert quantized_layers(converted) == {"clamped", "limited", "base"}
    assert not converted.quantization.capture.left_alone
    converted(torch.randn(2, 9))
    assert converted.limited.weight.abs().max().item() == pytest.approx(0.2)
