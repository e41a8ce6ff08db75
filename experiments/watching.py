"""Watching a big run: how early its final loss is known, and whether faults are flagged and healthy runs are not.

    python -m experiments.watching [--budget 2e12] [--out FOLDER]

First the OLMo ladder's four 1.3B runs, from its 12 smaller ones. Then real training on Python's source: a planned
ladder that is scored on the way and reaches a tenth of the budget, and its big run with ten seeds, with ten times the
rate, and with a third of the training files scrambled. Running it again resumes.
"""

import argparse
import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd

from cs_scaling import RecordedForecast, forecast, load_curves, plan, run_sweep
from cs_scaling.laws.watching import LadderRun, expected_curves, track
from cs_scaling.sweep.grid import load_grid
from experiments.published import studies_folder


def watched(curve, tokens, loss, recorded):
    """The error of the expected final loss before the run and after a third, and when it was first off track."""

    def after(fraction):
        points = np.searchsorted(curve["tokens"], 1.002 * fraction * tokens) + 1
        return track({name: values[:points] for name, values in curve.items()}, tokens, recorded)

    third = after(0.3)
    flagged = (fraction for fraction in np.arange(1, 20) / 20 if (found := after(fraction)) and found.since)
    return {
        "before %": 100 * (recorded.loss / loss - 1),
        "at 30% %": 100 * (third.loss / loss - 1) if third else np.nan,
        "half range %": 100 * (third.high / third.loss - 1) if third else np.nan,
        "flagged at": next(flagged, np.nan),
    }


def olmo():
    table = pd.read_csv(studies_folder() / "olmo_ladder_curves.csv").query("split == 'train'").sort_values("tokens")
    runs = {
        name: LadderRun(
            *rows[["params", "tokens", "loss"]].iloc[-1],
            {"tokens": [*rows["tokens"]], "validation.loss": [*rows["loss"]]},
        )
        for name, rows in table.groupby("run")
    }
    ladder = [run for run in runs.values() if run.params < 1e9]
    law = forecast(pd.DataFrame(ladder).drop(columns="curve"))
    for name, run in runs.items():
        if run.params > 1e9:
            expected = law.predict(run.params, run.tokens).iloc[0][["loss", "low", "high"]]
            recorded = RecordedForecast(
                **expected,
                curves=expected_curves(ladder, law.ensemble.loss, law.ensemble.margin, run.params, run.tokens),
            )
            yield {"run": name, **watched(run.curve, run.tokens, run.loss, recorded)}


def write_corpus(folder):
    """Every twentieth file is for validation."""
    chance, files = random.Random(0), sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [file.read_text(encoding="utf-8") for file in files]
    train = [text for number, text in enumerate(texts) if number % 20]
    scrambled = [text if number % 3 else "".join(chance.sample(text, len(text))) for number, text in enumerate(train)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, documents in {"train": train, "validation": texts[::20], "scrambled": scrambled}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def our_own(budget, out):
    write_corpus(corpus := out.absolute() / "corpus")
    study = plan(budget, out / "study.yaml", data=corpus / "train.jsonl", spend=budget / 2, out=out)
    scored = {"eval_every_frac": 0.05, "eval_tokens": 32768, "data.validation": str(corpus / "validation.jsonl")}
    run_sweep(study.grid, out, set=scored, progress=False)
    big = load_grid(path := out / "study" / "big.yaml").file
    rate = big.base["optimizer"]["lr_scheduler"]["peak_value"]
    variants = [
        {"name": "healthy", "grid": {"seed": list(range(10))}},
        {"name": "rate × 10", "optimizer.lr_scheduler.peak_value": 10 * rate},
        {"name": "scrambled", "data.path": str(corpus / "scrambled.jsonl")},
    ]
    runs, curves = run_sweep(path, out, set={"variants": variants}, progress=False), load_curves(out / big.name)
    for run in runs.itertuples():
        curve = curves[curves["run_id"] == run.run_id].to_dict("list")
        yield {"run": run.variant, **watched(curve, run.tokens, run.loss, big.forecast)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=2e12)
    parser.add_argument("--out", type=Path, default=Path("runs/watching"))
    options = parser.parse_args()
    for rows in (olmo(), our_own(options.budget, options.out)):
        print(pd.DataFrame(rows).round(2).to_string(index=False), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
