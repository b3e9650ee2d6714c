"""The converted model in other people's hands: pickled, and called by their trainers."""

import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn

import quantize_tool as qt
from quantize_tool.graph.model import float_view, state_of
from tests.conversion_checks import Net, backward, call

SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
IDS = torch.randint(1, 30, (16, 6), generator=torch.Generator().manual_seed(0))


def forward(m, x, scale=2.0):
    hidden = m.drop(m.norm(m.conv(x)).relu()).flatten(2).transpose(1, 2)
    with torch.autocast("cpu", enabled=False):
        hidden = m.middle(m.gru(hidden)[0][:, -1].float()).sign()
    found = m.head(hidden * torch.tensor([1.0, 2, 3, 4])).sigmoid()
    found[:, 0] *= scale
    return {"found": found}


@pytest.mark.slow
def test_a_pickled_model_runs_trains_and_exports_the_same(tmp_path):
    layers = {"conv": nn.Conv2d(2, 3, 3), "norm": nn.BatchNorm2d(3), "drop": nn.Dropout()}
    layers |= {"gru": nn.GRU(3, 5, batch_first=True), "middle": nn.Linear(5, 4)}
    model = Net(forward, head=nn.Linear(4, 2), **layers).eval()
    converted = qt.convert(model, example := (torch.randn(3, 2, 5, 5),), "tnn")
    torch.save(converted, tmp_path / "model.pt")
    restored = pickle.loads(pickle.dumps(torch.load(tmp_path / "model.pt", weights_only=False)))
    for name, each in {"a": converted, "b": restored}.items():
        qt.finetune(each, [torch.ones(5, 2, 6, 6).cumsum(3)], teacher=model, epochs=1)
        torch.manual_seed(0)
        backward(each.train(), example)
        qt.export(each, example, tmp_path / f"{name}.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert torch.equal(converted.conv.weight.grad, restored.conv.weight.grad)


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(num_attention_heads=2, **SIZES)
    model = transformers.BertForSequenceClassification(config).eval()
    return model, qt.convert(model, {"input_ids": IDS[:2], "attention_mask": IDS[:2] * 0 + 1})


@pytest.mark.slow
def test_the_stock_trainer_trains_evaluates_and_resumes(bert, tmp_path):
    model, converted = bert[0], pickle.loads(pickle.dumps(bert[1]))
    assert list(inspect.signature(converted.forward).parameters) == list(
        inspect.signature(model.forward).parameters
    )
    rows = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "label": int(ids[0] % 2), "note": "x"}
        for ids in IDS
    ]
    options = {"learning_rate": 0.02, "save_steps": 20, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=30, report_to=[], **options)
    trainer = transformers.Trainer(converted, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.9 * before
    assert trainer.predict(rows).predictions.shape == (16, 2)
    assert len(converted.quantization.labelled_routes) == 1
    assert trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-20")).global_step == 30
    inputs = {"input_ids": IDS, "attention_mask": IDS * 0 + 1}
    labelled = converted.eval()(**inputs, labels=IDS[:, 0] % 2)
    assert torch.equal(labelled.logits, converted(**inputs).logits)


def test_the_loss_is_the_models_own():
    config = transformers.LlamaConfig(num_attention_heads=2, **SIZES)
    model = transformers.LlamaForCausalLM(config).eval()
    converted = qt.convert(model, {"input_ids": IDS[:2]})
    exact = float_view(converted.quantization.capture, state_of(converted))
    for ids in (IDS, IDS[:3, :4]):
        batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 8, -100)}
        torch.testing.assert_close(call(exact, batch)[0], model(**batch).loss)
    with pytest.raises(qt.InputError, match="converted for the inputs"):
        converted(input_ids=IDS, attention_mask=IDS)
