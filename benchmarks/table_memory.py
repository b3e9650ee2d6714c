"""Peak memory while a 100 MB table is read, as a multiple of the file's size. Linux only.

python -m benchmarks.table_memory
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from quantize_tool.inputs import DataOptions, load_data

FILE_BYTES = 10**8


def write_tables(folder: Path) -> None:
    random = np.random.default_rng(0)
    pixels = random.integers(1, 256, (500, 785)) * (random.random((500, 785)) < 0.19)
    floats = random.normal(size=(2000, 21)).round(6)
    words = ["a", "stirring", "funny", "and", "finally", "transporting", "film", "café", "😀"]
    texts = [" ".join(random.choice(words, 20)) for _ in range(2000)]
    lines = {
        "floats.csv": [",".join(map(str, row)) for row in floats.tolist()],
        "pixels.csv": [",".join(map(str, row)) for row in pixels.tolist()],
        "text.csv": [f'"{text}",{row % 2}' for row, text in enumerate(texts)],
        "text.jsonl": [json.dumps({"text": text}, ensure_ascii=False) for text in texts],
    }
    for name, rows in lines.items():
        content = "".join(f"{row}\n" for row in rows).encode()
        (folder / name).write_bytes(content * round(FILE_BYTES / len(content)))
    columns = {f"x{index}": random.normal(size=FILE_BYTES // 168) for index in range(21)}
    parquet.write_table(pa.table(columns), folder / "floats.parquet")


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def measure(path: Path) -> None:
    tokenizer = SimpleNamespace(model_max_length=128) if path.stem == "text" else None
    before = resident_bytes("VmRSS")
    load_data(str(path), DataOptions(tokenizer=tokenizer), trust=False, notify=lambda _: None)
    print(f"{path.name}: {(resident_bytes('VmHWM') - before) / path.stat().st_size:.1f}x")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(folder))
        for path in sorted(Path(folder).iterdir()):
            subprocess.run([sys.executable, "-m", "benchmarks.table_memory", path], check=True)


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
