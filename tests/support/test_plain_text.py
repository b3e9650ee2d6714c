from quantize_tool.support.plain_text import escaped, without_folders


def test_what_steers_a_terminal_is_written_out_and_other_text_stays():
    assert escaped("\x1b[2J\r\n\x9b\u202e") == r"\x1b[2J\r\n\x9b\u202e"
    assert escaped("R² ± 層") == "R² ± 層"


def test_absolute_paths_lose_their_folders(tmp_path):
    (folder := tmp_path / "Ada L" / "work").mkdir(parents=True)
    text = f"--data '{folder}/rows.csv' -o={folder}/a.onnx, in 3 rows/s from data/x or /block/conv"
    expected = "--data 'rows.csv' -o=a.onnx, in 3 rows/s from data/x or /block/conv"
    assert without_folders(text) == expected
