import pytest

from quantize_tool.cli.flags import as_flag
from quantize_tool.support.options import spelled_by


@pytest.fixture(autouse=True)
def _messages_with_flags():
    with spelled_by(as_flag):
        yield
