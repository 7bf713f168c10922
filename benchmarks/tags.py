"""Several tags for each image, beside a logistic regression for each tag and cleanlab.

The images are mosaics of one to four tiles, or film posters. Both sides get the same features.
"""

import argparse
import io
import resource
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict

from benchmarks import peer
from benchmarks.common import RESULTS, Stopwatch, parse_column, print_table
from coteach import MultiLabelAuditor
from coteach.config.settings import QUALITIES
from coteach.data.sources import Source, read_sources
from coteach.features.extraction import extract_features
from coteach.features.frozen import load_frozen_backbone

TILE_SIDE, MOSAIC_COUNT, TEST_SHARE = 98, 1600, 0.25
OMITTED_SHARE, ADDED_SHARE, MIN_GENRE_SHARE = 0.3, 0.02, 0.05


class Case(NamedTuple):
    name: str
    features: np.ndarray
    given: np.ndarray
    true: np.ndarray


def embed_files(paths: list[Path]) -> np.ndarray:
    backbone = load_frozen_backbone(*QUALITIES["fast"]).select_readouts(["output", "12:max"])
    return extract_features([Source(str(path)) for path in paths], backbone).values


def build_mosaics(name: str, columns: list[str]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the features, and the tags by each of `columns`. No tile is used twice."""
    sets = [parse_column(f"{name}:{column}").read("train") for column in columns]
    random, sources = np.random.default_rng(0), sets[0].train.sources
    order = random.permutation(min(len(sources), 4 * MOSAIC_COUNT))
    ends = np.cumsum(random.integers(1, 5, MOSAIC_COUNT))
    groups = np.split(order, ends[ends <= len(order)])[:-1]
    (directory := RESULTS / "mosaics" / name).mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(len(groups))]
    if not paths[-1].exists():
        contents = list(read_sources(sources[: len(order)]))
        for path, rows in zip(paths, groups, strict=True):
            mosaic = Image.new("RGB", (2 * TILE_SIDE,) * 2, "grey")
            for row, cell in zip(rows, np.random.default_rng(rows).permutation(4), strict=False):
                tile = Image.open(io.BytesIO(contents[row])).convert("RGB").resize((TILE_SIDE,) * 2)
                mosaic.paste(tile, (cell % 2 * TILE_SIDE, cell // 2 * TILE_SIDE))
            mosaic.save(path, quality=92)
    features = embed_files(paths)
    identity = np.eye(len(sets[0].classes), dtype=np.int8)
    return features, [np.array([identity[s.train.labels[g]].max(0) for g in groups]) for s in sets]


def add_noise(true: np.ndarray) -> np.ndarray:
    draws = np.random.default_rng(1).random(true.shape)
    return np.where(true, draws >= OMITTED_SHARE, draws < ADDED_SHARE).astype(np.int8)


def read_posters(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """A sample of github.com/laxmimerit/Movies-Poster_Dataset, with its commoner IMDb genres."""
    table = pd.read_csv(directory / "train.csv").sample(MOSAIC_COUNT, random_state=0)
    tags = table.iloc[:, 2:].to_numpy(np.int8)
    paths = [directory / "Images" / f"{name}.jpg" for name in table["Id"]]
    return embed_files(paths), tags[:, tags.mean(0) >= MIN_GENRE_SHARE]


def iterate_cases(posters: Path | None) -> Iterator[Case]:
    columns = ["clean", "aggregate", "random1", "worst"]
    features, matrices = build_mosaics("cifar10n", columns)
    yield from (
        Case(f"cifar10n {c}", features, m, matrices[0])
        for c, m in zip(columns, matrices, strict=True)
    )
    features, (true,) = build_mosaics("clothing", ["clean"])
    yield from (
        Case("clothing clean", features, true, true),
        Case("clothing omitted", features, add_noise(true), true),
    )

    if posters:
        features, true = read_posters(posters)
        yield Case("posters as published", features, true, true)
        yield Case("posters omitted", features, add_noise(true), true)


def tune_classifiers(features: np.ndarray, tags: np.ndarray) -> list[LogisticRegression]:
    folds, model = KFold(3, shuffle=True, random_state=0), LogisticRegression(max_iter=1000)
    search = GridSearchCV(model, {"alpha": peer.ALPHAS}, cv=folds, scoring="neg_log_loss")
    return [search.fit(features, column).best_estimator_ for column in tags.T]


def run_peer(
    features: np.ndarray, tags: np.ndarray
) -> tuple[list[LogisticRegression], np.ndarray, np.ndarray]:
    """Returns its classifiers, its flagged pairs, and a score for each image."""
    from cleanlab.multilabel_classification import filter, rank

    models, lists = tune_classifiers(features, tags), [row.nonzero()[0].tolist() for row in tags]
    folds = KFold(5, shuffle=True, random_state=0)
    probabilities = np.column_stack(
        [
            cross_val_predict(model, features, column, cv=folds, method="predict_proba")[:, 1]
            for model, column in zip(models, tags.T, strict=True)
        ]
    )
    flags = filter.find_multilabel_issues_per_class(lists, probabilities, n_jobs=1)
    return models, flags, 1 - rank.get_label_quality_scores(lists, probabilities)


def score_case(case: Case) -> list[object]:
    count = round((1 - TEST_SHARE) * len(case.features))
    normalised = peer.normalise_features(case.features, case.features[:count].mean(0, dtype="f"))
    train, test = np.split(normalised, [count])
    given, true, test_tags = case.given[:count], case.true[:count], case.true[count:]
    auditor = MultiLabelAuditor().fit(case.features[:count], given)
    models, flags, ranking = run_peer(train, given)
    is_wrong = given != true
    if not is_wrong.any():
        return [case.name, *(f"{f.any(1).mean():.1%} flagged" for f in (auditor.suspect_, flags))]

    def score_models(models: list[LogisticRegression]) -> float:
        scores = np.column_stack([model.decision_function(test) for model in models])
        return 100 * average_precision_score(test_tags, scores)

    uncleaned = score_models(models)
    for model, column, is_flagged in zip(models, given.T, flags.T, strict=True):
        model.fit(train[~is_flagged], column[~is_flagged])
    return [
        case.name,
        *(100 * f1_score(is_wrong.ravel(), f.ravel()) for f in (auditor.suspect_, flags)),
        *(
            100 * average_precision_score(is_wrong.any(1), r)
            for r in (auditor.p_wrong_.max(1), ranking)
        ),
        100 * average_precision_score(test_tags, predict_with_heads(case.features, given, auditor)),
        max(uncleaned, score_models(models)),
        score_models(tune_classifiers(train, true)),
    ]


def predict_with_heads(
    features: np.ndarray, given: np.ndarray, auditor: MultiLabelAuditor
) -> np.ndarray:
    """The default model's probabilities for the rows after those of `given`."""
    import torch

    from coteach import Settings
    from coteach.auditing.scaling import fit_scaling
    from coteach.training.modes import FrozenMode
    from coteach.training.store import Store
    from coteach.training.tags import TagLabels

    train, test = np.split(features, [len(given)])
    mode = FrozenMode((scaling := fit_scaling(train)).view_scaled(train), scaling)
    labels = TagLabels(
        given, np.zeros(given.shape, bool), auditor.groups_, auditor.posterior_, auditor=auditor
    )
    with torch.no_grad():
        return (
            labels.fit_networks(mode, Settings(), Store())
            .model(torch.from_numpy(test).float())
            .numpy()
        )


def time_large_case(row_count: int = 50_000, tag_count: int = 80, peer_tag_count: int = 2) -> None:
    """Generated features. The peer's time is linear in the tags, so it is scaled up from a few."""
    random = np.random.default_rng(0)
    true = random.random((row_count, tag_count)) < np.geomspace(0.2, 0.005, tag_count)
    features = true.astype("f") @ random.standard_normal((tag_count, 768), "f")
    features += 5 * random.standard_normal(features.shape, "f")
    given = add_noise(true)
    with Stopwatch() as own:
        MultiLabelAuditor().fit(features, given)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    columns = np.linspace(0, tag_count, 2 * peer_tag_count + 1, dtype=int)[1::2]
    with Stopwatch() as other:
        run_peer(peer.normalise_features(features, features.mean(0)), given[:, columns])
    row = [own.seconds, gigabytes, other.seconds * tag_count / peer_tag_count]
    print_table(["Seconds", "Peak GB", "The peer's seconds, scaled"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="time 50,000 rows of 80 tags")
    warnings.simplefilter("ignore")
    parser.add_argument("--posters", type=Path, help="a clone of the repository of film posters")
    if (arguments := parser.parse_args()).large:
        return time_large_case()
    header = ["Case", "F1", "Peer's", "AP", "Peer's", "mAP", "Peer's", "Ceiling"]
    return print_table(header, map(score_case, iterate_cases(arguments.posters)))


if __name__ == "__main__":
    main()
