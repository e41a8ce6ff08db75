"""Scores and mixtures on published runs: OLMo's 7B and 13B from its ladder, and RegMix's test runs from its others.

python -m experiments.beyond_loss
"""

import pandas as pd

from cs_scaling import forecast, mix
from experiments.published import studies_folder


def olmo_scores(studies):
    """A row for each task and large run, in points."""
    table = pd.read_csv(studies / "olmo_tasks.csv")
    ladder, large = table[table["split"] == "train"], table[table["split"] != "train"].groupby("run").tail(1)
    found = []
    for column in table.columns[table.columns.str.endswith("_acc")]:
        predicted = forecast(ladder, large[["params", "tokens"]], score=column).predictions
        scores = 100 * predicted[["score", "score_low", "score_high"]].assign(observed=large[column].to_numpy())
        found.append(scores.assign(task=column, run=large["run"].to_numpy()))
    found = pd.concat(found, ignore_index=True)
    inside = found["observed"].between(found["score_low"], found["score_high"])
    return found.assign(error=found["score"] - found["observed"], inside=inside)


def regmix_ranks(studies, columns=None):
    """The rank correlation on each split of test runs [validation set, split]."""
    table = pd.read_csv(studies / "regmix.csv")
    train, test, found = table[table["split"] == "train"], table[table["split"] != "train"], {}
    for column in columns or table.columns[table.columns.str.startswith("loss.")]:
        ranks = test.assign(predicted=mix(train, column, test).predictions["loss"]).groupby(["split", "params"])
        found[column] = ranks.apply(lambda rows, column=column: rows["predicted"].corr(rows[column], "spearman"))
    return pd.DataFrame(found).T


if __name__ == "__main__":
    scores = olmo_scores(studies_folder())
    print(scores.round(1).to_string())
    half = ((scores["score_high"] - scores["score_low"]) / 2).median()
    print(f"Mean error {scores['error'].abs().mean():.2f} points; {scores['inside'].mean():.0%} inside ±{half:.1f}")
    ranks = regmix_ranks(studies_folder())
    print(pd.concat([ranks, ranks.mean().to_frame("mean").T]).round(4).to_string())
