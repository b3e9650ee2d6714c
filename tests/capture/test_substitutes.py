"""Functions that are captured as other operators give what PyTorch's own give."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import quantize_tool as qt
from quantize_tool.capture import substitutes
from tests.conversion_checks import (
    Net,
    call,
    check_conversion,
    file_outputs,
    float_outputs,
    free_axes,
    quantized_layers,
)

TOKENS = torch.tensor([3, 1, 1, 4, 0, 5, 2, 1])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    table = torch.randn(6, 3)
    layouts = [
        {"input": TOKENS, "offsets": torch.tensor([0, 0, 1, 3, 3, 8])},
        {"input": TOKENS, "offsets": torch.tensor([0, 2, 2, 8]), "include_last_offset": True},
        {"input": TOKENS.view(4, 2)},
    ]
    for layout, padding in itertools.product(layouts, (None, 1, -1)):
        factors = torch.rand(layout["input"].shape) if mode == "sum" else None
        options = {"weight": table, "mode": mode, "padding_idx": padding, **layout}
        options["per_sample_weights"] = factors
        torch.testing.assert_close(substitutes.embedding_bag(**options), F.embedding_bag(**options))


def test_bags_are_packed_and_an_empty_one_gives_zeros_in_the_file(path):
    bags = {
        mode: nn.EmbeddingBag(6, 5, mode=mode, sparse=mode == "mean") for mode in ("mean", "max")
    }
    model = Net(lambda m, *inputs: (m.mean(*inputs), m.max(*inputs)), **bags)
    converted = check_conversion(model, (TOKENS, torch.tensor([0, 3, 5])), path)
    assert quantized_layers(converted) == {"mean", "max"}
    assert converted.quantization.interface.batch_axes == {"args_1": 0}
    other = TOKENS[:7], torch.tensor([0, 2, 2, 7])
    found = file_outputs(path, other)
    torch.testing.assert_close(found, call(converted, other))
    assert [output.any(1).tolist() for output in found] == [[True, False, True, False]] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"n_fft": 16, "window": torch.hann_window(16)}, None),
        ({"n_fft": 15, "hop_length": 4, "normalized": True}, 50),
        ({"n_fft": 16, "hop_length": 5, "win_length": 11, "window": torch.hamming_window(11)}, 62),
        ({"n_fft": 16, "center": False, "onesided": False}, None),
    ],
)
def test_istft(options, length):
    for wave in (torch.randn(2, 60), torch.randn(60)):
        spectrum = torch.stft(wave, return_complex=True, **options)
        spectrum = spectrum * torch.rand(spectrum.shape)
        found = substitutes.istft(spectrum, length=length, **options)
        expected = torch.istft(spectrum, length=length, **options)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_enhancer_takes_any_length(path):
    def forward(m, wave):
        spectrum = torch.stft(wave, 16, 4, window=m.window, return_complex=True)
        mask = m.net(spectrum.abs()).sigmoid()
        forms = (
            spectrum * mask,
            torch.polar(spectrum.abs() * mask, spectrum.angle()),
            spectrum.abs() * mask * torch.exp(1j * spectrum.angle()),
            F.pad(spectrum[:, :-1], (0, 0, 0, 1)).unsqueeze(1).flatten(1, 2) / (mask + 1j),
            spectrum * torch.complex(mask, spectrum.real * spectrum.imag),
        )
        return torch.istft(sum(forms), 16, 4, window=m.window, length=wave.shape[1])

    model = Net(forward, net=nn.Conv1d(9, 9, 3, padding=1), window=torch.hann_window(16))
    converted = check_conversion(model, (torch.randn(2, 64),), path)
    other = (torch.randn(3, 101),)
    torch.testing.assert_close(file_outputs(path, other), call(converted, other), atol=1e-3, rtol=0)


def test_a_programs_bags_are_substituted_too():
    bags, example = nn.EmbeddingBag(6, 5, padding_idx=1), (TOKENS, torch.tensor([0, 3, 3]))
    free = [{0: torch.export.Dim.DYNAMIC}] * 2
    converted = qt.convert(
        torch.export.export(bags, example, dynamic_shapes=free).module(), example
    )
    assert quantized_layers(converted) == {"weight"}
    torch.testing.assert_close(float_outputs(converted, example), [bags(*example)])


def test_grouped_mm():
    rows, experts, ends = torch.randn(7, 4), torch.randn(4, 4, 8), torch.tensor([2, 2, 6, 7])
    expected = torch.cat(
        [x @ w for x, w in zip(rows.tensor_split(ends[:-1]), experts, strict=True)]
    )
    torch.testing.assert_close(substitutes.grouped_mm(rows, experts, ends), expected)


def packing(m, x, lengths):
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    packed, (hidden, cell) = m.lstm(packed)
    packed, last = m.gru(packed, hidden[:1])
    padded, _ = pad_packed_sequence(packed, batch_first=True, padding_value=-1, **m.padding(x))
    return m.head(padded).mean(1), hidden[-1], cell[-1], last[0]


@pytest.mark.parametrize("padding", [lambda x: {}, lambda x: {"total_length": x.shape[1]}])
@pytest.mark.slow
def test_packed_sequences(padding, path):
    layers = {"lstm": nn.LSTM(3, 4, 2, bidirectional=True), "gru": nn.GRU(8, 4)}
    model = Net(packing, head=nn.Linear(4, 2), padding=padding, **layers)
    example = torch.randn(3, 6, 3), torch.tensor([2, 6, 4])
    other = torch.randn(4, 9, 3), torch.tensor([7, 1, 3, 7])
    converted = qt.convert(model.eval(), example)
    torch.testing.assert_close(float_outputs(converted, other), call(model, other))
    qt.finetune(converted, [example, other], teacher=model, epochs=1)
    qt.export(converted, example, path)
    assert free_axes(path) == [[0, 1], [0]]
    torch.testing.assert_close(file_outputs(path, other), call(converted, other))


def test_reading_the_packed_values_is_refused_with_the_line():
    def forward(m, x, lengths):
        return m.head(pack_padded_sequence(x, lengths, batch_first=True).data)

    with pytest.raises(qt.InputError, match=r"pack_padded_sequence at .*test_subs.*padded batch"):
        qt.convert(Net(forward, head=nn.Linear(3, 2)), (torch.randn(2, 4, 3), torch.tensor([4, 2])))
