"""Are our benchmarks' log-likelihoods those that `transformers` gives for the exported weights?

python -m experiments.benchmark_scores TORCH_PYTHON BENCHMARK.jsonl...

A small model is trained with a BPE and with bytes. Each file is scored as it is, and with some letters made ones that
are not ASCII, at two micro-batch sizes. The exit status is 1 if any answer's differs by more than 1e-4.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

from cs_scaling import ExecutionConfig, evaluate, export_run, run_sweep
from cs_scaling.runner import WEIGHTS, Job, Monitor, RunContext
from cs_scaling.store import Store
from cs_scaling.sweep.hardware import find_hardware
from cs_scaling.tasks.language.benchmark_plan import prompts_for
from cs_scaling.tasks.language.benchmark_scores import log_likelihoods, padded_lengths
from cs_scaling.tasks.language.runner import LanguageRunner
from cs_scaling.train.checkpoints import load_weights

SEQ_LEN = 512
THEIRS = """
import json, math, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).double()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
start = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
for path in sys.argv[2:]:
    totals, right, bits = [], [], []
    for item in map(json.loads, open(path, encoding="utf-8")):
        contexts = item.get("context_options") or [item.get("query") or item["context"]]
        answers, own = item.get("choices") or [item["continuation"]], []
        for context, answer in ((context, answer) for context in contexts for answer in answers):
            first, ids = len(start + tokenizer.encode(context)), start + tokenizer.encode(context + " " + answer)
            logs = model(torch.tensor([ids])).logits[0, first - 1 : -1].log_softmax(-1).detach()
            own.append(logs[range(len(logs)), ids[first:]].sum().item())
        gold = item.get("gold", 0)
        right.append(own.index(max(own)) == gold if len(own) > 1 else logs.argmax(-1).tolist() == ids[first:])
        bits.append(-own[gold] / math.log(2) / len((" " + answers[gold % len(answers)]).encode()))
        totals += own
    print(json.dumps([totals, sum(right) / len(right), sum(bits) / len(bits)]))
"""


def with_other_letters(path, folder):
    def changed(value):
        if isinstance(value, list):
            return list(map(changed, value))
        return value.replace("th", "þ").replace("7", "七").replace("ing", "😀") if isinstance(value, str) else value

    items = [{key: changed(value) for key, value in json.loads(line).items()} for line in path.read_text().splitlines()]
    (folder / f"{path.stem}_not_ascii.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    return folder / f"{path.stem}_not_ascii.jsonl"


def ours(store, run_id, files, micro_batch_size):
    execution, stored = ExecutionConfig(micro_batch_size=micro_batch_size), store.run(run_id)
    runner = LanguageRunner(RunContext(execution, find_hardware(execution, dry_run=False), store.data))
    job = Job(stored.result().config | {"benchmarks": list(map(str, files))}, store.data, store.data)
    compiled, (run,) = runner.prepare([job], Monitor())
    predict = partial(compiled.predict, jax.device_put(load_weights(stored.outputs_with_weights() / WEIGHTS)))
    prompts = [prompts_for(each, run.config, run.task.corpus) for each in run.config.benchmarks]
    return [log_likelihoods(each, padded_lengths(SEQ_LEN, "plain"), False, predict)[0] for each in prompts]


def main(root, python, *given):
    files = [file for path in map(Path, given) for file in (path.absolute(), with_other_letters(path, root))]
    base = {"model": {"params": "35k"}, "seq_len": SEQ_LEN, "batch_size": 4, "steps": 60}
    grid = {
        "recipe": "muon_wsd",
        "base": base,
        "grid": {"data.tokenizer": ["bytes", {"kind": "bpe", "vocab_size": 512}]},
    }
    run_sweep(grid, root / "runs", progress=False)
    worst = 0.0
    for _, run in evaluate(root / "runs", files, progress=False).iterrows():
        folder = export_run(run["run_id"], root / run["run_id"], runs=root / "runs").folder
        theirs = map(json.loads, subprocess.check_output([python, "-c", THEIRS, folder, *files]).splitlines())
        each_batch = zip(*(ours(Store(root / "runs"), run["run_id"], files, rows) for rows in (1, 4)), strict=True)
        for file, found, (totals, acc, bpb) in zip(files, each_batch, theirs, strict=True):
            differences = np.abs(np.array(found) - totals).max(), abs(run[f"{file.stem}.bpb"] - bpb)
            print(f"{file.stem}: differences {differences[0]:.1e} and {differences[1]:.1e} in bpb; ", end="")
            print(f"accuracy {run[f'{file.stem}.acc']:.4f} here, {acc:.4f} there", flush=True)
            worst = max(worst, *differences)
    return worst <= 1e-4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(__doc__ if len(sys.argv) < 3 else not main(Path(scratch), *sys.argv[1:]))
