"""Does a real pretrained model give the loss that it gives in `transformers`, and improve when it is continued?

python -m experiments.pretrained MODEL_FOLDER BOOKS_FOLDER TORCH_PYTHON

The first book is for validation, and the others for training. The exit status is 1 if either answer is no.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cs_scaling import TrainingConfig, load_curves, run_sweep
from cs_scaling.data import open_corpus

THEIRS = """
import sys, numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
rows = torch.from_numpy(numpy.load(sys.argv[2])).long()
with torch.no_grad():
    print(numpy.mean([model(row[None], labels=row[None]).loss.item() for row in rows]))
"""


def main(model, books, python):
    held_out, *others = sorted(map(str, Path(books).absolute().glob("*.txt")))
    base = {
        "init_from": str(Path(model).absolute()),
        "data": {"kind": "text", "path": others, "validation": held_out},
        "optimizer": {
            "eps_root": 0,
            "lr_scheduler": {"kind": "warmup_stable_decay", "peak_value": 2e-5, "warmup_steps": 2},
        },
        **{"seq_len": 256, "batch_size": 4, "steps": 10, "eval_tokens": 4096},
    }
    with tempfile.TemporaryDirectory() as scratch:
        after = run_sweep({"name": "on", "base": base}, scratch)["loss"].item()
        before = load_curves(Path(scratch, "on")).set_index("step")["validation.loss"][0]
        corpus = open_corpus(TrainingConfig.model_validate(base).data, Path(scratch, "data"))
        np.save(rows := Path(scratch, "rows.npy"), corpus.validation_rows(4096, 256)["validation"].tokens.astype(int))
        theirs = float(subprocess.check_output([python, "-c", THEIRS, model, rows]))
    print(f"Loss in transformers {theirs:.6f}, here {before:.6f}, and after 10 steps {after:.6f}")
    return abs(before - theirs) < 1e-4 and after < before


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 4 else not main(*sys.argv[1:]))
