"""Peak memory and CPU time of `cs-scaling prepare` on 100 MB and 1 GB of synthetic text.

    python experiments/prepare_memory.py [CASE ...]

The text is made-up words with Zipf's frequencies. It needs 3 GB of temporary disk space.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = (100_000_000, 1_000_000_000)
CASES = {
    "text": ("one.txt", "bytes"),
    "zstd": ("lines.jsonl.zst", "bytes"),
    "parquet": ("one_row_group.parquet", "bytes"),
    "bpe": ("lines.jsonl", "bpe"),
}


def documents(size):
    import numpy as np

    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwyp"))
    words = np.array(["".join(rng.choice(letters, 2 + int(np.log(rank)) // 2)) for rank in range(1, 30_001)], object)
    odds = 1 / np.arange(1, len(words) + 1)
    prose = " ".join(rng.choice(words, 4_000_000, p=odds / odds.sum()))
    while size > 0:
        start, length = rng.integers(len(prose) - 8000), rng.integers(200, 8000)
        size -= length
        yield prose[start : start + length]


def write(path, size):
    import pyarrow.parquet
    import zstandard

    if path.suffix == ".parquet":
        table = pyarrow.table({"text": list(documents(size))})
        pyarrow.parquet.write_table(table, path, row_group_size=len(table), write_batch_size=128)
        return
    with zstandard.open(path, "wt") if path.suffix == ".zst" else path.open("w") as file:
        for text in documents(size):
            file.write((text if path.suffix == ".txt" else json.dumps({"text": text})) + "\n")


def measure(name, tokenizer, size):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        # In another process, since a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, __file__, "--write", path, str(size)], check=True)
        command = ["-m", "cs_scaling", "prepare", path, "--out", Path(folder, "out"), "--tokenizer", tokenizer]
        child = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime


def main(cases):
    for case in cases:
        for size in SIZES:
            peak, seconds = measure(*CASES[case], size)
            print(f"{case:8} {size / 1e6:5.0f} MB: peak {peak / 1e6:4.0f} MB, {seconds:6.1f} CPU-seconds", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(sys.argv[1:] or CASES)
