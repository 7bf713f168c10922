"""The commands. Results go to standard output, and everything else to standard error."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import coteach
from coteach import distributed
from coteach.cli.options import (
    FEATURES,
    INTERPRETING,
    READING,
    add_setting_options,
    drop_unset,
    parse_grid,
)
from coteach.cli.output import (
    escape_control_characters,
    format_evaluation,
    format_inspection,
    format_predictions,
)
from coteach.config.student import STUDENT_SETTINGS
from coteach.errors import CoteachError
from coteach.progress import logger

app = typer.Typer(
    description=coteach.__doc__,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Data = Annotated[
    str, Argument(description="A path or URL: class directories, a table, boxes or archives.")
]
RunDirectory = Annotated[Path, Argument(description="A directory written by train or audit.")]
Recipe = Annotated[str | None, Option(description="clothing1m, animal10n, cifar10 or cifar100.")]
Config = Annotated[
    Path | None, Option(description="Settings, as TOML or a run's run.json; flags override them.")
]
Decisions = Annotated[
    Path | None, Option(description="A file of decisions. Default: that of the run's project.")
]
RepeatedData = Annotated[
    str | None, Argument(description="A path or URL. Default: the data of the run in --config.")
]
AsJson = Annotated[bool, Option("--json", description="Print one JSON object.")]
Device = Annotated[str, Option(description="cpu, cuda or mps.")]
Out = Annotated[
    Path | None, Option(description="The run directory. Default: runs/NAME, then NAME-2…")
]
Corrections = Annotated[Path | None, Option(description="A table of reviewed labels.")]
Overwrite = Annotated[bool, Option("--overwrite", description="Replace the run in --out.")]

GATE_STATUS = 3  # 1 is an error, and 2 a mistake in the command.


def print_result(text: str) -> None:
    if distributed.get_rank() == 0:
        print(escape_control_characters(text))


def find_data(data: str | None, config: Path | None) -> str:
    if data is None and not (config and config.name == "run.json"):
        raise typer.BadParameter("it is missing", param_hint="DATA")
    if data is None and config:
        from coteach.storage.locations import find_data_path

        run = coteach.load(config.parent)
        return find_data_path(run.directory, run.record)
    return str(data)


@app.callback(invoke_without_command=True)
def show_help_or_version(
    context: typer.Context,
    version: Annotated[bool, Option("--version", description="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"coteach {coteach.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo(out: Annotated[Path | None, Option(description="The run directory.")] = None) -> None:
    """Plant wrong labels in bundled images, and watch them be found."""
    from coteach.api.demo import run_demo

    print_result(run_demo(out))


@app.command()
@add_setting_options(*READING, *INTERPRETING)
def inspect(
    data: Data,
    as_json: AsJson = False,
    decode_all: Annotated[
        bool, Option("--decode-all", description="Also find damage past the header.")
    ] = False,
    **settings: Any,
) -> None:
    """Show what train would see, in seconds and with no model."""
    result = coteach.inspect(data, decode_all=decode_all, **settings)
    print_result(json.dumps(result, indent=1) if as_json else format_inspection(result))
    if result["refusal"]:
        raise CoteachError(result["refusal"])


@app.command()
@add_setting_options()
def train(
    data: RepeatedData = None,
    out: Out = None,
    recipe: Recipe = None,
    config: Config = None,
    corrections: Corrections = None,
    stage1: Annotated[
        Path | None, Option(description="An earlier run whose stage 1 to start from.")
    ] = None,
    overwrite: Overwrite = False,
    **settings: Any,
) -> None:
    """Train a robust model and list the suspect labels."""
    run = coteach.train(
        find_data(data, config),
        out,
        recipe=recipe,
        config=config,
        corrections=corrections,
        stage1=stage1,
        overwrite=overwrite,
        **settings,
    )
    print_result(run.summary())


@app.command()
@add_setting_options(*READING, *INTERPRETING, *FEATURES, "history", "decisions", "seed")
def audit(
    data: RepeatedData = None,
    out: Out = None,
    reference_run: Annotated[
        Path | None, Option(description="An earlier run, by which to judge DATA as a new batch.")
    ] = None,
    features: Annotated[
        Path | None, Option(description="Your own embeddings, as .npy or Parquet.")
    ] = None,
    probabilities: Annotated[
        Path | None, Option(description="Your own out-of-sample probabilities, likewise.")
    ] = None,
    config: Config = None,
    corrections: Corrections = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    max_noise_rate: Annotated[
        float | None,
        Option(ge=0, le=1, description="Exit with status 3 above this share, in any split."),
    ] = None,
    max_leak_count: Annotated[
        int | None, Option(ge=0, description="Exit with status 3 above this many leaked images.")
    ] = None,
    **settings: Any,
) -> None:
    """Find wrong labels, copies and leaks in every split, without training a model."""
    import msgspec

    run = coteach.audit(
        find_data(data, config),
        out,
        reference_run=reference_run,
        features=features,
        probabilities=probabilities,
        config=config,
        corrections=corrections,
        overwrite=overwrite,
        **settings,
    )
    violations = run.check(max_noise_rate=max_noise_rate, max_leak_count=max_leak_count)
    if as_json:
        about = {
            "directory": str(run.directory),
            "images": run.record.data.images,
            "unseen_classes": run.record.data.unseen_classes,
        }
        print_result(
            json.dumps(
                about | msgspec.to_builtins(run.record.audit) | {"violations": violations}, indent=1
            )
        )
    else:
        print_result(run.summary())
    for violation in violations:
        logger.warning(violation)
    if violations:
        sys.stdout.flush()
        raise typer.Exit(GATE_STATUS)


@app.command()
def tasks(
    run: RunDirectory,
    out: Annotated[Path, Option(description="The new .json file.")],
    image_url: Annotated[
        str | None, Option(description="Put before each image's name. Default: embed small copies.")
    ] = None,
    count: Annotated[
        int | None, Option(ge=1, metavar="N", description="Write only the N most useful.")
    ] = None,
    queue: Annotated[
        Literal["suspects", "unlabelled"] | None,
        Option(description="Default: any unlabelled images, with --count or without suspects."),
    ] = None,
) -> None:
    """Write the suspects, or the images to label next, as Label Studio tasks."""
    count = coteach.load(run).export_tasks(out, image_url=image_url, count=count, queue=queue)
    print_result(
        f"Wrote {count:,} tasks to {out}, and their configuration to {out.with_suffix('.xml')}."
    )


@app.command()
def review(
    run: RunDirectory,
    spot_check: Annotated[
        int,
        Option(ge=0, metavar="N", description="Label N random images to measure true accuracy."),
    ] = 0,
    port: Annotated[
        int | None, Option(ge=0, le=65535, description="Default: 8642, or any that is free.")
    ] = None,
    browser: Annotated[bool, Option(description="Open the page in a browser.")] = True,
    decisions: Decisions = None,
) -> None:
    """Confirm or fix suspects in the browser."""
    from coteach.report.summary import format_review_summary

    loaded = coteach.load(run, decisions).review(spot_check=spot_check, port=port, browser=browser)
    print_result(format_review_summary(loaded.directory, loaded.record, loaded.spot_check()))


@app.command()
def relabel(
    run: RunDirectory,
    out: Annotated[Path, Option(description="The new table or directory.")],
    threshold: Annotated[
        float | None,
        Option(
            description="Also apply suggestions of at least this probability, as model-labelled."
        ),
    ] = None,
    copy: Annotated[
        bool, Option("--copy", description="Fill class directories with copies, not links.")
    ] = False,
    drop_duplicates: Annotated[
        bool, Option("--drop-duplicates", description="Keep one image of each set of copies.")
    ] = False,
    drop_leaks: Annotated[
        bool, Option("--drop-leaks", description="Keep each set of copies in one split.")
    ] = False,
    decisions: Decisions = None,
) -> None:
    """Write the cleaned data set, leaving the original alone."""
    counts = coteach.load(run, decisions).relabel(
        out, threshold=threshold, copy=copy, drop_duplicates=drop_duplicates, drop_leaks=drop_leaks
    )
    print_result(
        f"Wrote {out}: {', '.join(f'{count:,} {kind}' for kind, count in counts.items())}."
    )


@app.command()
def import_history(run: RunDirectory, decisions: Decisions = None) -> None:
    """Add a run's decisions from the history of coteach 0.4 to its project."""
    count = coteach.load(run, decisions).import_history()
    print_result(f"Imported {count:,} decisions; train or audit again to apply them.")


@app.command()
@add_setting_options(*READING, "class_depth")
def evaluate(
    run: RunDirectory,
    data: Data,
    as_json: AsJson = False,
    split: Annotated[
        str | None, Option(description="Default: test, else val, else all the data.")
    ] = None,
    against: Annotated[
        Path | None, Option(description="Another run, for the paired difference from it.")
    ] = None,
    mistakes: Annotated[
        Path | None, Option(description="Write the images that the model got wrong, as CSV.")
    ] = None,
    decisions: Decisions = None,
    device: Device = "cpu",
    **settings: Any,
) -> None:
    """Measure accuracy on labelled data."""
    from coteach.data.safe_csv import format_csv
    from coteach.files import write_file

    if mistakes and mistakes.exists():
        raise CoteachError(f"{mistakes} already exists; choose another --mistakes")
    result = coteach.load(run, decisions).evaluate(
        data, against=against, split=split, device=device, **drop_unset(settings)
    )
    if mistakes:
        rows = (
            [m["image"], m["label"], m["predicted"], f"{m['confidence']:.4f}"]
            for m in result["mistakes"]
        )
        write_file(mistakes, format_csv(["image", "label", "predicted", "confidence"], rows))
    print_result(json.dumps(result, indent=1) if as_json else format_evaluation(result))


@app.command()
@add_setting_options("image_column", "image_directory", "encoding")
def predict(
    run: RunDirectory,
    paths: Annotated[list[str], Argument(description="Images, directories or tables.")],
    top_k: Annotated[
        int, Option(ge=1, metavar="K", description="List the K likeliest classes.")
    ] = 1,
    probabilities: Annotated[
        bool, Option("--probabilities", description="Add a column for every class.")
    ] = False,
    device: Device = "cpu",
    **settings: Any,
) -> None:
    """Print a label for each image, as CSV."""
    loaded, count = coteach.load(run), None if probabilities else top_k
    predictions = loaded.predict(paths, top_k=count, device=device, **drop_unset(settings))
    unreadable = [prediction for prediction in predictions if prediction.problem]
    if len(unreadable) == len(predictions):
        raise CoteachError(
            f"no image could be read; {unreadable[0].image}: {unreadable[0].problem}"
        )
    listed = loaded.classes if probabilities else []
    sys.stdout.write(format_predictions(predictions, min(top_k, len(loaded.classes)), listed))
    sys.stdout.flush()
    for prediction in unreadable:
        logger.info(f"Skipped {prediction.image}: {prediction.problem}")


@app.command()
@add_setting_options(*(name for name in STUDENT_SETTINGS if name != "flip"))
def distill(
    run: RunDirectory,
    out: Annotated[
        Path | None, Option(description="The student's run. Default: RUN-student.")
    ] = None,
    unlabelled: Annotated[
        str | None, Option(metavar="DATA", description="More images, for the run's model to label.")
    ] = None,
    flip: Annotated[bool, Option("--flip", description="Mirror images at random.")] = False,
    overwrite: Overwrite = False,
    decisions: Decisions = None,
    **settings: Any,
) -> None:
    """Train one small, fast network from a run. The default backbone is MobileNetV4."""
    student = coteach.load(run, decisions).distill(
        out, unlabelled=unlabelled, overwrite=overwrite, flip=flip, **drop_unset(settings)
    )
    print_result(student.summary())


@app.command()
def export(
    run: RunDirectory,
    out: Annotated[
        Path | None, Option(description="Default: NAME.onnx, NAME.pt2 or NAME-timm.")
    ] = None,
    format: Annotated[
        Literal["onnx", "torch", "timm"], Option(description="timm is for a student.")
    ] = "onnx",
    precision: Annotated[
        Literal["auto", "float32", "int8"],
        Option(description="float32 has standard operators only; int8 is for a student."),
    ] = "auto",
    out_of_distribution: Annotated[
        bool, Option("--out-of-distribution", description="Add a second output of that name.")
    ] = False,
) -> None:
    """Write the model, with its card, for another runtime."""
    path = coteach.load(run).export(
        out, format=format, precision=precision, out_of_distribution=out_of_distribution
    )
    print_result(f"Wrote {path} and its model card, checked against predict.")


@app.command()
@add_setting_options()
def compare(
    data: Data,
    vary: Annotated[
        list[str], Option(metavar="KEY=A,B", description="A setting and its values; repeatable.")
    ],
    seeds: Annotated[int, Option(ge=1, metavar="N", description="Runs for each cell.")] = 3,
    test: Annotated[
        str | None, Option(description="Data to score on. Default: the test split, else a fifth.")
    ] = None,
    search: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B", description="Values for each cell to choose from on validation data."
        ),
    ] = None,
    out: Annotated[
        Path, Option(description="The directory for the table, the plot and each result.")
    ] = Path("runs/compare"),
    recipe: Recipe = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Compare settings or methods over several seeds."""
    varied, searched = parse_grid(vary), parse_grid(search)
    result = coteach.compare(
        data,
        varied,
        seeds=seeds,
        test=test,
        search=searched,
        out=out,
        recipe=recipe,
        config=config,
        **settings,
    )
    print_result(f"{result}The table and the plot are in {out}.")
