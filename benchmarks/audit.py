"""The audit alone, beside the same-features peer, on the cases of `generator`."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, precision_recall_curve

from benchmarks import generator, peer
from benchmarks.common import print_table
from benchmarks.on_features import Arrays, run_trial
from coteach import LabelAuditor
from coteach.auditing.config import DEFAULT_CONFIG, AuditConfig

DECISION_COUNT, REWRITE_THRESHOLD = 10, 0.95
ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "refitting": {"refit_count": 0},
    "the given label's share of the targets": {"label_share": 0},
    "the likelihood's weighting": {"likelihood_scale": 1e9},
    "the dependent hypothesis": {"instance_dependence": 0},
    "the sharpness for small classes": {"sharpness_class_rows": 0},
    "the overlap discount": {"overlap_discount": 0},
    "the plain hypothesis's least weight": {"min_plain_weight": 0},
    "class reliability": {"max_ambiguity": 99},
    "the interval's margin for overlap": {"overlap_margin": 0},
}

type Row = dict[str, Any]


def fit_auditor(
    data: Arrays, config: AuditConfig = DEFAULT_CONFIG, groups: np.ndarray | None = None
) -> LabelAuditor:
    classes = range(max(data.labels.max(), data.true_labels.max()) + 1)
    return LabelAuditor(config).fit(data.features, data.labels, groups, classes=classes)


def score_audit(data: Arrays, auditor: LabelAuditor) -> Row:
    is_wrong, flags = data.labels != data.true_labels, auditor.suspect_
    is_rewritten = flags & (auditor.posterior_.max(1) >= REWRITE_THRESHOLD)
    row = dict(zip(("estimate", "low", "high"), auditor.noise_interval_, strict=True)) | {
        "true": is_wrong.mean(),
        "flagged": flags.mean(),
        "class flagged": pd.Series(flags).groupby(data.labels).mean().max(),
        "rewritten": is_rewritten.sum(),
        "rewritten right": (auditor.suggested_ == data.true_labels)[is_rewritten].sum(),
    }
    if not is_wrong.any():
        return row
    precision, recall, _ = precision_recall_curve(is_wrong, auditor.p_wrong_)
    best = (2 * precision * recall / (precision + recall + 1e-12)).max()
    return row | {"F1": f1_score(is_wrong, flags), "best F1": best}


def score_peer(data: Arrays) -> Row:
    """Its test error is that of the better of its two models."""
    mean = data.features.mean(0, dtype=np.float32)
    train, test = (peer.normalise_features(f, mean) for f in (data.features, data.test_features))
    classes, labels = np.unique(data.labels, return_inverse=True)
    with joblib.parallel_config("sequential"):
        models = peer.fit_models(train, labels, 0)
    flags, is_wrong = (
        models[1].get_label_issues()["is_label_issue"],
        data.labels != data.true_labels,
    )
    errors = [np.mean(classes[model.predict(test)] != data.test_true_labels) for model in models]
    f1 = f1_score(is_wrong, flags) if is_wrong.any() else np.nan
    return {"peer F1": f1, "peer flagged": flags.mean(), "peer error": min(errors)}


def measure_decisions(data: Arrays, auditor: LabelAuditor, random: np.random.Generator) -> Row:
    """By selection of the reviewed rows, how far the estimate moves away from the truth."""
    is_wrong, p_wrong = data.labels != data.true_labels, auditor.p_wrong_
    draws, before = random.random(len(p_wrong)), abs(auditor.noise_rate_ - is_wrong.mean())
    priorities = {
        "suspects": p_wrong,
        "random rows": draws,
        "only mistakes": draws + is_wrong,
        "only right suspects": p_wrong - 2 * is_wrong,
    }
    row = {}
    for name, priority in priorities.items():
        rows = np.argsort(-priority)[:DECISION_COUNT].tolist()
        auditor.update(dict(zip(rows, data.true_labels[rows].tolist(), strict=True)))
        row[f"moved by {name}"] = abs(auditor.noise_rate_ - is_wrong.mean()) - before
        auditor.update(dict.fromkeys(rows))
    return row


def measure_case(case: generator.Case, with_training: bool) -> Row:
    data, random = case.data, np.random.default_rng(case.seed)
    auditor = fit_auditor(data)
    row = {"case": str(case), "kind": case.noise_kind, "rows": len(data.labels)}
    row |= score_audit(data, auditor) | score_peer(data) | measure_decisions(data, auditor, random)
    half = np.sort(random.permutation(len(data.labels))[: len(data.labels) // 2])
    half_data = Arrays(*(part[half] for part in data[:3]), *data[3:5])
    _, row["half low"], row["half high"] = fit_auditor(half_data).noise_interval_
    if case.copy_share and "F1" in row:
        row["grouped F1"] = score_audit(data, fit_auditor(data, groups=data.true_groups))["F1"]
    if with_training:
        row["error"] = 1 - run_trial(data)["accuracy"] / 100
    return row


def summarise_cases(results: Iterable[Row]) -> Iterator[tuple[str, str]]:
    """Yield each aim with its result."""
    table = pd.DataFrame(results)
    table = table.reindex(columns=table.columns.union(["grouped F1", "error"], sort=False))
    noisy, clean = table[table["true"] > 0], table[table["true"] == 0]

    def format_share(is_met: pd.Series) -> str:
        return f"{is_met.sum()} of {len(is_met)} ({is_met.mean():.0%})"

    is_covered = (table["low"] <= table["true"]) & (table["true"] <= table["high"])
    yield "The interval covers the true rate", format_share(is_covered)
    for kind, part in is_covered.groupby(table["kind"]):
        yield f"… noise: {kind}", format_share(part)
    names = ["under 300", "300 to 999", "1,000 or more"]
    for size, part in table.groupby(pd.cut(table["rows"], [0, 299, 999, np.inf], labels=names)):
        width = 100 * (part["high"] - part["low"]).median()
        yield f"… {size} rows", f"{format_share(is_covered[part.index])}; median width {width:.1f}"
    overlaps = (table["half low"] <= table["high"]) & (table["low"] <= table["half high"])
    yield "It overlaps that of a random half", format_share(overlaps)
    f1, peer_f1 = noisy["F1"], noisy["peer F1"]
    yield "Mean F1, ours / peer's", f"{100 * f1.mean():.1f} / {100 * peer_f1.mean():.1f}"
    yield "Mean 1 − F1, ours ÷ peer's", f"{(1 - f1.mean()) / (1 - peer_f1.mean()):.2f}"
    yield "F1 at least the peer's less 3", format_share(f1 >= peer_f1 - 0.03)
    yield "F1 within 5 of the best cut", format_share(f1 >= noisy["best F1"] - 0.05)
    gaps = (table["grouped F1"] - table["F1"]).dropna()
    yield "Bursts: F1 within 5 of that with groups", format_share(gaps <= 0.05)
    for name in table.filter(like="moved by"):
        yield f"Ten decisions: at most 1 point {name}", format_share(table[name] <= 0.01)
    limits = (clean["peer flagged"] / 2).clip(lower=0.02)
    yield "Clean: at most 2% flagged, or half the peer's", format_share(clean["flagged"] <= limits)
    yield "… and under 25% of any class", format_share(clean["class flagged"] < 0.25)
    right, count = table["rewritten right"].sum(), table["rewritten"].sum()
    yield "Right labels from `--threshold 0.95`", f"{right:,} of {count:,} ({right / count:.1%})"
    if len(excess := (table["error"] - table["peer error"]).dropna()):
        yield "Test error at most 1 point above the peer's", format_share(excess <= 0.01)
        yield "… mean and largest excess", f"{100 * excess.mean():.1f}, {100 * excess.max():.1f}"


def print_ablations(cases: list[generator.Case]) -> None:
    def measure_ablation(name: str) -> list[object]:
        config = AuditConfig(**ABLATIONS[name])
        table = pd.DataFrame(score_audit(c.data, fit_auditor(c.data, config)) for c in cases)
        shares = (
            table["F1"].mean(),
            (table["estimate"] - table["true"]).abs().mean(),
            ((table["low"] <= table["true"]) & (table["true"] <= table["high"])).mean(),
            table["flagged"][table["true"] == 0].mean(),
            table["rewritten right"].sum() / table["rewritten"].sum(),
        )
        return [name, *(100 * share for share in shares)]

    header = ["Without", "F1", "Rate's error", "Coverage", "Flagged if clean", "Right rewrites"]
    print_table(header, map(measure_ablation, ABLATIONS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--max-rows", type=int, default=generator.MAX_ROW_COUNT)
    parser.add_argument("--held-out", action="store_true", help="the sets that guide no default")
    parser.add_argument("--train", type=int, default=0, help="on how many cases to train a model")
    parser.add_argument("--ablate", action="store_true", help="take out one part at a time")
    parser.add_argument("--csv", help="a file for each case's figures")
    arguments = parser.parse_args()
    sets = generator.HELD_OUT_SETS if arguments.held_out else generator.DEVELOPMENT_SETS
    cases = (generator.draw_case(seed, sets, arguments.max_rows) for seed in range(arguments.cases))
    if arguments.ablate:
        print_ablations(list(cases))
        return
    results = [measure_case(case, case.seed < arguments.train) for case in cases]
    if arguments.csv:
        pd.DataFrame(results).to_csv(arguments.csv, index=False)
    print_table(["Aim", "Result"], summarise_cases(results))


if __name__ == "__main__":
    main()
