"""Reproduce the answers of published scaling studies from their run tables. The tests run the same functions.

python -m experiments.reproduce_studies
"""

import math
import sys
from dataclasses import dataclass

import numpy as np

from cs_scaling.laws import fit, load_runs
from experiments.published import studies_folder


@dataclass(frozen=True)
class Answer:
    what: str
    found: float
    known: float
    tolerance: float

    @property
    def holds(self):
        return abs(self.found - self.known) <= self.tolerance


def objective(what, found, known):
    return Answer(what, found, known, 1e-4 * known)


def exponent(what, found, known):
    return Answer(what, found, known, 0.002)


def prediction(what, found, known):
    return Answer(what, found, known, 1e-3 * known)


def coefficients(law, **known):
    """Exponents are held to 0.002 and the floor to 0.1%; A and B can move by percents at no cost to the fit."""
    for name, value in known.items():
        tolerance = {"E": 1e-3 * value, "A": 0.02 * value, "B": 0.02 * value}.get(name, 0.002)
        yield Answer(name, law.coefficients[name], value, tolerance)


def chinchilla(folder):
    law = fit(folder / "chinchilla_epoch.csv", where="outlier == 0")
    yield from coefficients(law, E=1.8172, A=477.8, B=2143, alpha=0.3473, beta=0.3672)
    yield objective("objective", law.objective, 1.018274e-3)
    for name, known in {"E": 0.026, "alpha": 0.015, "beta": 0.021}.items():
        yield Answer(f"standard error of {name}", law.draws.values[name].std(), known, 0.1 * known)
    for name in ("chinchilla_epoch.csv", "as-published/chinchilla_epoch.csv"):
        yield exponent(f"beta on all of {name}", fit(folder / name, resamples=0).coefficients["beta"], 0.4531)


def gemstones(folder):
    for name in ("gemstones.csv", "as-published/gemstones.jsonl"):
        law = fit(folder / name, resamples=0)
        yield from coefficients(law, E=1.951, alpha=0.2592, beta=0.5973)
        yield objective(f"objective on {name}", law.objective, 6.592534e-3)
    for flops, known in (("flops_detailed", 0.4579), ("flops", 0.4842)):
        law = fit(folder / "gemstones_curves.csv", "envelope", columns={"flops": flops}, resamples=0)
        yield exponent(f"envelope on {flops}", law.coefficients["a"], known)


def porian(folder):
    runs = load_runs(folder / "porian_isoflop.csv")
    for group, method, known in (
        ("base_long_kaplan_kaplan", "akima", 0.835),
        ("base_long_kaplan_standard", "akima", 0.706),
        ("base_short_kaplan_standard", "akima", 0.602),
        ("base_short_chinchilla_standard", "akima", 0.571),
        ("tuned_short_const_standard", "akima", 0.497),
        ("base_long_kaplan_kaplan", "parabola", 0.865),
    ):
        law = fit(runs, "isoflop", method=method, where=f"group == rw_{group}", resamples=0)
        yield Answer(f"{group}, {method}", law.coefficients["a"], known, 0.01)


def llama3(folder):
    for name in ("llama3_isoflop.csv", "as-published/llama3_isoflop.csv"):
        law = fit(folder / name, "isoflop", method="parabola", resamples=0)
        yield exponent(f"exponent of tokens in {name}", law.coefficients["b"], 0.5368)
        yield Answer("tokens at 3.8e25 FLOPs", law.allocate(3.8e25).tokens, 16.1e12, 0.05e12)


def overtraining(folder):
    runs = load_runs(folder / "overtraining.csv", where="group == rpj")
    five = "(params < 1B and token_multiplier == 20) or (params < 20M and token_multiplier == 320)"
    law = fit(runs, "overtraining", objective="squares", where=five, resamples=0)
    for where, known in (("params > 6B", 0.732), ("params > 1B and token_multiplier == 640", 0.710)):
        run = load_runs(runs, where=where).iloc[0]
        miss = law.predict(params=run["params"], tokens=run["tokens"]) / run["loss"] - 1
        yield Answer(f"miss in % where {where}", 100 * abs(miss), known, 0.002)
    six = f"{five} or (params < 2B and token_multiplier == 20)"
    yield from coefficients(fit(runs, "downstream", where=six, resamples=0), epsilon=0.857, k=2.206, gamma=0.715)


def olmo(folder):
    law = fit(folder / "olmo_ladder.csv", where="split == train", resamples=0)
    run = load_runs(folder / "olmo_ladder.csv", where="params > 13B").iloc[0]
    yield prediction("loss of the 13B model", law.predict(params=run["params"], tokens=run["tokens"]), 2.34439)


def data_constrained(folder):
    runs = load_runs(folder / "data_constrained.csv", where="in_paper_fit == 1")
    base = {"A": math.exp(6.255414), "B": math.exp(7.3049974), "E": math.exp(0.6254804)}
    base |= {"alpha": 0.3526596, "beta": 0.3526596}
    paper = fit(runs, "data_constrained", fixed=base | {"R_D": 15.387756, "R_N": 5.309743}, resamples=0)
    yield Answer("the paper's loss", paper.predict(params=6.34e9, tokens=242e9, unique_tokens=25e9), 2.2256441, 1e-6)
    yield objective("the paper's objective", paper.objective, 0.0158259)
    best = fit(runs, "data_constrained", fixed=base, resamples=0)
    yield objective("the best objective", best.objective, 0.0158047)
    yield Answer("R_D", best.coefficients["R_D"], 95.4, 1)
    yield Answer("R_N", best.coefficients["R_N"], 1.71, 0.02)


def multipower_rates(name):
    """The rate at every step of one of Luo et al.'s schedules."""
    kind, last = name.split("_")[0], int(name.split("_")[-1])
    step, peak, end = np.arange(16_000 if kind == "wsdcon" else last), 3e-4, 3e-5
    decayed = np.clip((step - 20_000) / 4_000, 0, 1)
    rates = {
        "constant": np.full(len(step), peak),
        "cosine": end + (peak - end) * (1 + np.cos(np.pi * (step - 2160) / (len(step) - 2160))) / 2,
        "wsd": peak * (end / peak) ** decayed,
        "wsdld": peak + (end - peak) * decayed,
        "wsdcon": np.where(step < 8000, peak, last * 1e-5),
    }[kind]
    return np.where(step < 2160, peak * step / 2159, rates)


def multipower(folder):
    for size, runs in load_runs(folder / "multipower.csv").groupby("params"):
        schedules = {name: multipower_rates(name) for name in runs["schedule"].unique()}
        law = fit(runs, "multi_power", where="split == train", schedules=schedules, resamples=0)
        errors = [
            np.abs(law.predict(lr=schedules[name], step=curve["step"]) / curve["loss"] - 1).mean()
            for name, curve in runs[runs["split"] == "test"].groupby("schedule")
        ]
        # Fitted to convergence, the known errors are 0.14% to 0.22%.
        yield Answer(f"test error in % at {size:.3g} parameters", 100 * np.mean(errors), 0.18, 0.045)


def steplaw(folder):
    runs = load_runs(folder / "steplaw.csv")
    law = fit(runs, "hyperparameters", resamples=0)
    yield Answer("near-best runs", law.n_runs, 129, 0)
    yield from coefficients(law, p=-0.7662, q=0.1970, r=0.6125)
    yield prediction("c", law.coefficients["c"], 77.69)
    yield prediction("c_batch", law.coefficients["c_batch"], 0.2085)
    excess = []
    for (params, tokens), cell in runs.groupby(["params", "tokens"]):
        best = [law.predict(params=params, tokens=tokens, of=name) for name in ("lr", "batch_tokens")]
        nearest = (np.log(cell[["lr", "batch_tokens"]] / best) ** 2).sum(axis=1).idxmin()
        excess.append(cell["loss"][nearest] / cell["loss"].min() - 1)
    yield Answer("excess loss in % at the nearest grid point", 100 * np.mean(excess), 0.1, 0.05)
    law = fit(folder / "as-published/steplaw.csv", "hyperparameters", columns={"loss": "smooth loss"}, resamples=0)
    yield from coefficients(law, p=-0.7662, q=0.1970, r=0.6125)
    yield prediction("c_batch as published, times 2,048", 2048 * law.coefficients["c_batch"], 0.2085)


def cs336(folder):
    for name in ("cs336_isoflop.csv", "as-published/cs336_isoflop.json"):
        yield from coefficients(fit(folder / name, resamples=0), E=2.69, A=1606.4, B=3210.7, alpha=0.34, beta=0.36)
        law = fit(folder / name, "isoflop", method="parabola", resamples=0)
        yield exponent(f"parabolas on {name}", law.coefficients["a"], 0.5146)


def broken(folder):
    law = fit(folder / "bnsl_addition.csv", "broken", x="examples", where="split == train", resamples=0)
    test = load_runs(folder / "bnsl_addition.csv", where="split == test")
    misses = np.log1p(law.predict(examples=test["examples"])) - np.log1p(test["loss"])
    # No answer is published. Another fit of one break reached 0.011, so anything from 0 to that will do.
    yield Answer("held-out RMS error in ln(1 + y), at most 0.011", np.sqrt(np.mean(misses**2)), 0, 0.011)


STUDIES = (
    chinchilla,
    gemstones,
    porian,
    llama3,
    overtraining,
    olmo,
    data_constrained,
    multipower,
    steplaw,
    cs336,
    broken,
)

if __name__ == "__main__":
    answers = [(study.__name__, answer) for study in STUDIES for answer in study(studies_folder())]
    for study, answer in answers:
        verdict = "ok  " if answer.holds else "MISS"
        print(f"{verdict} {study:17}{answer.what:56}{answer.found:<15.8g}known {answer.known:.8g}")
    print(f"{sum(answer.holds for _, answer in answers)} of {len(answers)} answers reproduced")
    sys.exit(not all(answer.holds for _, answer in answers))
