import pytest

from quantize_tool import inputs
from quantize_tool.decoding.writers import writer_of


@pytest.fixture
def loading(tmp_path):
    """Gives a tiny model of a kind, and its writer."""
    pytest.importorskip("transformers")
    from tests import generating_models as tiny

    def load(kind, **fields):
        source = inputs.ModelSource(str(tiny.save(kind, tmp_path, **fields)))
        loaded = inputs.load_model(source, trust=False, notify=lambda _: None)
        return loaded.module, writer_of(loaded)

    return load
