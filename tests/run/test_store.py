import sys
from pathlib import Path

import pytest
import torch

from quantize_tool.run.store import Store


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings from /proc")
def test_a_loaded_entry_leaves_its_file_unmapped(tmp_path):
    store = Store(tmp_path / "run")
    store.save("tuning", {"weight": torch.arange(4096.0)}, {"step": 3})
    tensors, facts = store.load("tuning")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert torch.equal(tensors["weight"], torch.arange(4096.0)) and facts == {"step": 3}
