import warnings

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.half_floats import narrowed_bias, narrowed_scales
from quantize_tool.graph.walk import latent_weights
from quantize_tool.lowering.lowering import lower
from quantize_tool.training import defaults, tuning
from tests.conversion_checks import Net
from tests.fitting.test_calibration import correlated, error
from tests.small_models import seeded
from tests.trained_models import same_state


def fitted(model, x, each=1e-6, epochs=0, **options):
    quantized = qt.convert(model.eval(), (x[:4],), f"coded:{each}", quantize_all=True, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The rows are too few")
        history = qt.finetune(
            quantized, list(x.split(64)), model, epochs=epochs, val_data=[x], task="regression"
        )
    return (quantized, history) if epochs else quantized


def codes_of(model):
    quantizer = model.quantization.weight_quantizer
    return {name: quantizer(name).freeze(rows).codes for name, rows in latent_weights(model)}


def bits(codes):
    return 8 * CODECS["coded"].pack(codes.numpy()).nbytes / codes.numel()


def network():
    return seeded(lambda: nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 48)))


def test_each_weight_adds_about_the_error_asked_for_and_a_quarter_of_it_costs_a_bit():
    model, x = network(), torch.randn(2048, 64)
    coarse, fine = fitted(model, x, 4e-7), fitted(model, x, 1e-7)
    assert error(fine, model, x) == pytest.approx(1e-7 * (64 * 96 + 96 * 48), rel=0.35)
    assert bits(codes_of(fine)["0"]) - bits(codes_of(coarse)["0"]) == pytest.approx(1, abs=0.15)


def test_correlated_inputs_let_later_weights_make_up_for_earlier_ones():
    model, x = network(), correlated(2048, 64)
    quantized = fitted(model, x)
    steered = error(quantized, model, x)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            quantized.get_parameter(name).copy_(parameter)
    assert steered < 0.2 * error(quantized, model, x)


def test_layers_that_the_rows_or_the_gradients_never_reach_keep_bits():
    def forward(m, x):
        return m.used(x) + m.rare(x) * (x[:, :1] > 50) + m.book(m.chooser(x).argmax(1))

    torch.manual_seed(0)
    layers = {name: nn.Linear(64, 64) for name in ("used", "rare", "chooser")}
    model = Net(forward, book=nn.Embedding(64, 64), **layers)
    found = {name: bits(x) for name, x in codes_of(fitted(model, torch.randn(512, 64))).items()}
    assert min(found["rare"], found["chooser"]) > found["used"] - 0.3 > 2


@pytest.mark.parametrize("flaw", ["overflow", "three digits"])
def test_a_model_that_bf16_does_not_suit_is_weighed_in_float32(flaw, monkeypatch):
    def forward(m, x):
        if flaw == "overflow":
            return m.layer(x).masked_fill(x > 2, torch.finfo(torch.float32).min).softmax(1)
        return m.layer(x + 1e4) - m.layer(torch.full_like(x, 1e4))

    model, x = Net(forward, layer=nn.Linear(64, 64)), torch.randn(256, 64)
    exact = fitted(model, x)
    monkeypatch.setattr(tuning, "bf16_pays", lambda *_: True)
    assert same_state(fitted(model, x).state_dict(), exact.state_dict())


def test_tokens_that_the_rows_lack_keep_bits():
    model = seeded(lambda: nn.Sequential(nn.Embedding(200, 64), nn.Tanh()))
    quantized = fitted(model, torch.randint(20, (512, 6)))
    assert error(quantized, model, torch.randint(20, 200, (64, 6))) < 0.05


def test_a_tied_table_spends_less_on_tokens_that_are_neither_read_nor_likely():
    def bits_of_rare_rows(is_tied):
        torch.manual_seed(0)
        table, head = nn.Embedding(400, 64), nn.Linear(64, 400)
        head.weight = table.weight if is_tied else nn.Parameter(table.weight.detach().clone())
        # Only the first 20 tokens are read, and only their scores count.
        model = Net(lambda m, x: m.head(m.table(x).tanh())[..., :20], table=table, head=head)
        codes = codes_of(fitted(model, torch.randint(20, (512, 6)), 1e-7))["table"].float()
        return (codes[20:].std() / codes[:20].std()).log2()

    assert bits_of_rare_rows(True) == pytest.approx(bits_of_rare_rows(False) - 1.1, abs=0.25)


@pytest.mark.parametrize("rows", [torch.zeros(64, 64), torch.ones(64, 64), torch.randn(4, 64)])
def test_dead_channels_and_singular_inputs_give_finite_weights(rows):
    model = network()
    with torch.no_grad():
        model[0].weight[:20], model[0].bias[:40] = 0, -1e3
    quantized = fitted(model, rows)
    assert all(tensor.isfinite().all() for tensor in quantized.state_dict().values())
    assert (quantized(rows) - model(rows)).abs().max() < 0.1


def test_pruned_weights_stay_zero():
    model = network()
    with torch.no_grad():
        model[0].weight *= (kept := torch.rand(96, 64) > 0.5)
    codes = codes_of(fitted(model, correlated(512, 64), 1e-8))["0"]
    assert not codes[~kept].any() and codes[kept].count_nonzero() > kept.sum() / 2


def convolutions():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(32)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    with torch.no_grad():
        norm.weight[:2] = torch.tensor([0, 1e-9])
    layers = nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, bias=False), norm, nn.Tanh()
    return nn.Sequential(*layers, nn.Conv2d(32, 2, 1)), torch.randn(256, 3, 6, 6)


def test_layers_on_8_bit_inputs_keep_codes_that_cannot_overflow():
    quantized = fitted(*convolutions(), 1e-14, activations="int6")
    assert [int(codes.abs().max()) > 64 for codes in codes_of(quantized).values()] == [0, 1, 0]


@pytest.mark.parametrize("epochs", [0, 8])
def test_folded_scales_and_biases_fit_16_bits_and_tuning_keeps_the_codes(epochs):
    model, x = convolutions()
    quantized = untuned = fitted(model, x, 1e-4)
    if epochs:
        quantized, history = fitted(model, x, 1e-4, epochs)
        assert history.kept_step and not same_state(quantized.state_dict(), untuned.state_dict())
    assert same_state(codes_of(quantized), codes_of(untuned))
    for layer in lower(quantized).layers:
        assert narrowed_scales(layer.positive_scale).itemsize == 2
        assert narrowed_bias(layer.bias).itemsize == 2


def test_an_offset_that_16_bits_would_spoil_stays_whole():
    model = Net(lambda m, x: m.layer(x) + m.offset, layer=nn.Linear(64, 8))
    model.offset = nn.Parameter(torch.full((1, 8), 3000.9))
    with torch.no_grad():
        model.layer.bias -= 3001.7
    x = torch.randn(512, 64)
    assert error(fitted(model, x), model, x) < 0.01


def test_the_same_seed_gives_the_same_model():
    model, x = convolutions()
    assert same_state(fitted(model, x).state_dict(), fitted(model, x).state_dict())


@pytest.mark.parametrize(("rate", "helps"), [(None, True), (0.5, False)])
def test_tuning_goes_on_only_if_its_first_steps_gain(rate, helps, monkeypatch):
    monkeypatch.setattr(defaults, "_FEW_ROW_STEPS", 100)
    model, x = convolutions()
    quantized = qt.convert(model.eval(), (x[:4],), "coded:1e-4", quantize_all=True)
    history = qt.finetune(quantized, list(x.split(64)), model, val_data=[x], lr=rate)
    assert (len(history.losses), history.kept_step > 0) == (100 if helps else 20, helps)
