"""What a capable user puts together today: timm, scikit-learn and cleanlab, as one process.

It imports nothing of coteach. It prints the seconds spent after the job was done, on test images,
so that they can be left out of its time. Without --labels it only computes features.
"""

import argparse
import functools
import io
import json
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

ALPHAS = [1 / c for c in (0.1, 0.3, 1, 3, 10, 30)]  # alpha = 1 / C
BACKBONE = "vit_small_patch14_dinov2.lvd142m"


def list_images(table: Path) -> list[Any]:
    import pandas as pd

    if table.is_dir():
        return sorted(table.iterdir())
    if table.suffix == ".csv":
        return [table.parent / name for name in pd.read_csv(table)["image"]]
    return [io.BytesIO(cell["bytes"]) for cell in pd.read_parquet(table)["image"]]


def load_batch(transform: Any, images: list[Any]) -> Any:
    import torch
    from PIL import Image

    return torch.stack([transform(Image.open(image).convert("RGB")) for image in images])


def compute_timm_features(images: list[Any], weights: str | None) -> np.ndarray:
    """Float32 (TF32 on a GPU), the whole image at 224 pixels, decoded on every core."""
    import joblib
    import timm
    import torch
    from torchvision import transforms

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    local = {"pretrained_cfg_overlay": {"file": weights, "custom_load": False}} if weights else {}
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=0, img_size=224, **local)
    model.to(device).eval()
    prepare = transforms.Compose(
        [
            transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    loader = torch.utils.data.DataLoader(
        images,
        batch_size=128 if device == "cuda" else 8,
        pin_memory=device == "cuda",
        num_workers=joblib.cpu_count() if len(images) > 1 else 0,
        collate_fn=functools.partial(load_batch, prepare),
    )
    with torch.inference_mode():
        features = [model(batch.to(device, non_blocking=True)) for batch in loader]
    return torch.cat(features).cpu().numpy()


def normalise_features(features: np.ndarray, mean: np.ndarray) -> np.ndarray:
    centred = features.astype(np.float32) - mean
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def fit_models(features: np.ndarray, labels: np.ndarray, seed: int) -> tuple[Any, Any]:
    """One fit per core, which is faster than sharing each fit among the cores."""
    from cleanlab.classification import CleanLearning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, StratifiedKFold
    from threadpoolctl import threadpool_limits

    folds = StratifiedKFold(3, shuffle=True, random_state=seed)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(max_iter=1000)
        search = GridSearchCV(model, {"alpha": ALPHAS}, cv=folds, n_jobs=-1).fit(features, labels)
        cleaner = CleanLearning(
            model.set_params(**search.best_params_),
            seed=seed,
            find_label_issues_kwargs={"n_jobs": 1},
        )
        return search, cleaner.fit(features, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a table, a directory, or features as .npy")
    parser.add_argument("--test", type=Path)
    parser.add_argument("--labels", type=Path, help=".npy; the results go beside it as .npz")
    parser.add_argument("--weights", help="a local file, in place of the published weights")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    def load_features(path: Path) -> np.ndarray:
        return (
            np.load(path)
            if path.suffix == ".npy"
            else compute_timm_features(list_images(path), arguments.weights)
        )

    train = load_features(arguments.train)
    if not arguments.labels:
        return
    mean, labels = train.mean(0, dtype=np.float32), np.load(arguments.labels)
    models = fit_models(normalise_features(train, mean), labels, arguments.seed)
    done = time.perf_counter()
    test = normalise_features(load_features(arguments.test), mean)
    issues = models[1].get_label_issues()
    np.savez(
        arguments.labels.with_suffix(".npz"),
        predicted=[model.predict(test) for model in models],
        flags=issues["is_label_issue"],
        ranking=1 - issues["label_quality"],
    )
    print(json.dumps(time.perf_counter() - done))


if __name__ == "__main__":
    main()
