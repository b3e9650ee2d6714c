from pathlib import Path

import pytest

from quantize_tool.inputs.user_code import import_object


@pytest.mark.parametrize(
    "files",
    [
        {
            "beside/net.py": "from . import block\nwidth = block.width",
            "beside/block.py": "width = 7",
        },
        {"up/nets/net.py": "from ..sizes import width", "up/sizes.py": "width = 7"},
        {
            "chain/nets/net.py": "from .block import width",
            "chain/nets/block.py": "from ..sizes import width",
            "chain/sizes.py": "width = 7",
        },
        {"repo/zoo/net.py": "from zoo.block import width", "repo/zoo/block.py": "width = 7"},
        {
            "mixed/net.py": "from .block import half\nimport other\nwidth = half + other.n",
            "mixed/block.py": "half = 3",
            "mixed/other.py": "n = 4",
        },
        {"net-1.0/net.py": "from .block import width", "net-1.0/block.py": "width = 7"},
        {"json/net.py": "from . import width", "json/__init__.py": "width = 7"},
        {"code/__init__.py": "from .block import width", "code/block.py": "width = 7"},
    ],
    ids=lambda files: next(iter(files)),
)
@pytest.mark.parametrize("is_run_beside", [False, True])
def test_a_file_imports_from_its_own_package(files, is_run_beside, monkeypatch):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    file = Path(next(iter(files)))
    if is_run_beside:
        monkeypatch.chdir(file.parent)
    spec = f"{file.name if is_run_beside else file}:width"
    assert import_object(spec, lambda _: None).value == 7
