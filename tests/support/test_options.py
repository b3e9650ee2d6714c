import pytest

from quantize_tool.support.options import as_keywords


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("If you trust it, add --trust.", "If you trust it, add trust=True."),
        ("Use --device cpu.", "Use device='cpu'."),
        ("(for a table, --label-column none).", "(for a table, label_column='none')."),
        ("Without --val-data, --max-drop is judged", "Without `val_data`, `max_drop` is judged"),
        ("as in --input-shape 1,3,224,224; or", "as in input_shape='1,3,224,224'; or"),
        ("--data sets/a.npz: Row 3", "data='sets/a.npz': Row 3"),
        ("Add --model FILE.py:NAME.", "Add model='FILE.py:NAME'."),
        ("Try --epochs 0, or a name with -o.", "Try epochs=0, or a name with `output`."),
        ("models--timm--resnet and --odd.npz stay", "models--timm--resnet and --odd.npz stay"),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert as_keywords(flags) == keywords
