"""The file names in a run directory. `docs/run-folder.md` describes each."""

from pathlib import Path

FORMAT_VERSION = 3

RECORD = "run.json"
WEIGHTS = "model.safetensors"
GRAPH = "model.onnx"
GRAPH_DATA = f"{GRAPH}.data"
LABELS = "labels.csv"
SKIPPED = "skipped.csv"
DUPLICATES = "duplicates.csv"
SAMPLES = "samples.parquet"
AUDITOR = "auditor.npz"
PLAN = "plan.npz"
SEARCH_INDEX = "search.npz"
DROPPED = "dropped.parquet"
TAGS = "tags.csv"
TAG_FINDINGS = "tags.npz"
NOVELTY = "novelty.npz"
ANNOTATORS = "annotators.csv"
IMAGES = "images.parquet"
REPORT = "report.html"
METRICS = "metrics.jsonl"
CORRECTIONS = "corrections.csv"
APPLIED_DECISIONS = "applied-decisions.csv"
DATA_LOCATION = "data-location.json"
STAGE1 = "stage1-*.safetensors"

# While a run trains
LOCK = ".lock"
WORK = "unfinished"
STARTED = f"{WORK}/settings.json"
CHECKPOINT = f"{WORK}/checkpoint.safetensors"
EPOCH_COUNT = f"{WORK}/epoch-count"  # under a student's time limit
RESULTS = f"{WORK}/results"
READY = f"{WORK}/ready"


def get_external_data_path(graph_path: Path) -> Path:
    return graph_path.with_name(f"{graph_path.name}.data")
