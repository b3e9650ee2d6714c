import sys
import types
from pathlib import Path

import pytest
import torch

from quantize_tool.cli.flags import as_flag
from quantize_tool.inputs import DataOptions, ModelSource, load_data, load_model
from quantize_tool.support.options import spelled_by

NET = """
from pathlib import Path
from torch import nn

Path("imported").touch()

class Net(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.first(x).relu())

def build():
    return Net()

instance = Net()
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        fields = getattr(sys.modules[name], "__dict__", {})
        if str(tmp_path) in str(fields.get("__file__") or fields.get("__path__")):
            del sys.modules[name]


@pytest.fixture
def notices():
    return []


@pytest.fixture
def model_from(notices):
    def load(path, definition=None, trust=False, **arguments):
        source = ModelSource(str(path), definition, arguments)
        return load_model(source, trust=trust, notify=notices.append)

    return load


@pytest.fixture
def data_from(notices):
    def load(spec, trust=False, **options):
        return load_data(str(spec), DataOptions(**options), trust=trust, notify=notices.append)

    return load


@pytest.fixture
def batch_from(data_from):
    def load(spec, **options):
        rows = data_from(spec, **options).data
        return rows.take(range(len(rows)))

    return load


@pytest.fixture
def save_net(monkeypatch):
    """Write net.py, and save a whole Net as another process would have, from `module_name`."""
    Path("net.py").write_text(NET)

    def save(path, module_name="net", width=3, beside=None):
        module = types.ModuleType(module_name)
        exec(NET, vars(module))
        Path("imported").unlink()
        net = module.Net(width)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module_name, module)
            torch.save(net if beside is None else {"model": net, "extra": beside}, path)
        return net

    return save


@pytest.fixture
def tokenizer():
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = ["[PAD]", "[UNK]", "good", "bad", "film", "very", '"']
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]"
    )


@pytest.fixture(autouse=True)
def _messages_with_flags():
    with spelled_by(as_flag):
        yield
