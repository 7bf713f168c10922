"""`Run.export`: a run's model in a format that other programs load, checked against `predict`."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from coteach.data.probes import load_probe_images
from coteach.errors import CoteachError, UsageError, build_unknown_name_error, format_parameter
from coteach.exporters import onnx_file
from coteach.exporters.card import format_card
from coteach.exporters.checking import Reference
from coteach.exporters.onnx_portability import make_portable
from coteach.files import write_atomically, write_file
from coteach.pipeline.predictor import Predictor
from coteach.pipeline.sample_images import load_training_pixels

SUFFIXES = {"onnx": ".onnx", "torch": ".pt2", "timm": "-timm"}
PRECISIONS = ["auto", "float32", "int8"]
CALIBRATION_IMAGE_COUNT, CHECKED_IMAGE_COUNT = 256, 16

_PIXELS_USAGE = (
    "The input, `pixels`, is uint8 of the shape (batch, height, width, 3); the model normalises "
    "it. The output is each class's probability."
)
_TIMM_USAGE = (
    "`timm.data.create_transform(**timm.data.resolve_model_data_config(model))` does the resizing "
    "and the normalisation. The output is each class's logit."
)
_HUB_HEADER = "---\nlibrary_name: timm\npipeline_tag: image-classification\n---\n"


@dataclass(frozen=True)
class ExportOptions:
    format: str
    precision: str
    out_of_distribution: bool

    def __post_init__(self) -> None:
        if self.format not in SUFFIXES:
            raise build_unknown_name_error("format", self.format, SUFFIXES)
        if self.precision not in PRECISIONS:
            raise build_unknown_name_error("precision", self.precision, PRECISIONS)
        if self.format != "onnx" and (self.precision == "int8" or self.out_of_distribution):
            raise UsageError(
                f"{format_parameter('precision', 'int8')} and "
                f"{format_parameter('out_of_distribution', True)} are for the format onnx"
            )


def export_run(predictor: Predictor, out: Path, options: ExportOptions) -> None:
    """`out` is replaced only by a model that passes the check."""
    if options.format == "timm":
        _export_timm(predictor, out)
        return
    suffix = SUFFIXES[options.format]
    if out.is_dir() or out.suffix != suffix:
        raise CoteachError(
            f"{format_parameter('out')} must name a file that ends in {suffix}, not {out}"
        )
    if out.resolve().parent == predictor.directory.resolve() and out.name == f"model{suffix}":
        raise CoteachError(f"{out} is the run's own file; choose another {format_parameter('out')}")
    export_file = _export_onnx if options.format == "onnx" else _export_torch
    write_file(out.with_name(f"{out.name}.md"), export_file(predictor, out, options))


def _export_onnx(predictor: Predictor, out: Path, options: ExportOptions) -> str:
    record, source = predictor.record, predictor.verify_graph()
    is_frozen, has_external_data = predictor.spec.mode == "frozen", bool(record.graph_data_sha256)
    threshold = record.outlier_threshold if options.out_of_distribution else None
    if options.out_of_distribution and threshold is None:
        raise CoteachError(f"{predictor.directory} has no outlier score, which needs the audit")
    model = onnx.load(source, load_external_data=False)
    if is_frozen and options.precision == "float32":
        model = _rebuild_in_float32(predictor, model)
    onnx_file.configure_outlier_output(model.graph, threshold)
    if not (is_frozen or has_external_data):
        from coteach.exporters.onnx_static import fold_constants

        model = fold_constants(model)
    model = make_portable(model)
    if options.precision == "int8":
        model = _quantise_model(predictor, model)
    is_exact = options.precision == "auto" or (options.precision == "float32" and not is_frozen)
    reference = _compute_reference(predictor, is_exact)
    with write_atomically(out) as temporary_path:
        onnx_file.copy_external_data(model, source, out)
        temporary_path.write_bytes(model.SerializeToString())
        actual = onnx_file.compute_probabilities(temporary_path, reference.pixels)
        card = format_card(out.stem, record, _PIXELS_USAGE, reference.check_outputs(actual))
        with temporary_path.open("ab") as file:  # Concatenated protobuf messages merge.
            file.write(onnx.ModelProto(doc_string=card).SerializeToString())
    return card


def _rebuild_in_float32(predictor: Predictor, stored: onnx.ModelProto) -> onnx.ModelProto:
    from coteach.exporters.onnx_graph import build_frozen_graph
    from coteach.features.extractor import build_extractor
    from coteach.storage.plan import read_plan

    plan = read_plan(predictor.directory, predictor.record)
    extractor = build_extractor(replace(plan, precision="float32"))
    heads = predictor.restore_heads(extractor)
    model = build_frozen_graph(extractor.get_graph(), heads, predictor.load_outlier_model())
    model.metadata_props.extend(stored.metadata_props)
    return model


def _quantise_model(predictor: Predictor, model: onnx.ModelProto) -> onnx.ModelProto:
    from coteach.exporters.onnx_static import quantise_statically

    flag = format_parameter("precision", "int8")
    if predictor.spec.mode == "frozen" or predictor.record.graph_data_sha256:
        raise CoteachError(f"{flag} is for a student; distill this run first")
    if not len(pixels := load_training_pixels(predictor, CALIBRATION_IMAGE_COUNT)):
        raise CoteachError(
            f"{flag} is calibrated on the run's training images, and none can be found; it needs "
            f"a run with an audit, and its data in {predictor.record.data.path}"
        )
    return quantise_statically(model, pixels)


def _export_torch(predictor: Predictor, out: Path, _: ExportOptions) -> str:
    from coteach.exporters import torch_file
    from coteach.pipeline.convert import build_metadata

    record = predictor.record
    reference = _compute_reference(predictor, is_exact=predictor.spec.mode == "finetune")
    program = torch_file.trace_program(predictor.restore_module(), reference.pixels)
    metadata = build_metadata(
        record.classes, predictor.preprocessing, record.k_star, predictor.spec
    )
    files = {"metadata.json": json.dumps(metadata)}
    content = torch_file.serialise_program(program, files)
    check = reference.check_outputs(torch_file.compute_probabilities(content, reference.pixels))
    write_file(out, content)
    return format_card(out.stem, record, _PIXELS_USAGE, check)


def _export_timm(predictor: Predictor, out: Path) -> None:
    from coteach.exporters import timm_directory
    from coteach.models.network import Ensemble
    from coteach.models.paper_networks import PAPER_BACKBONES

    record, spec = predictor.record, predictor.spec
    if spec.channels or spec.network_count > 1 or record.architecture in PAPER_BACKBONES:
        raise CoteachError(
            "the format timm is for a student, which is one timm network with no hidden layer; "
            "distill this run first"
        )
    if out.exists():
        raise CoteachError(f"{out} already exists; choose another {format_parameter('out')}")
    reference, ensemble = _compute_reference(predictor, is_exact=True), predictor.restore_module()
    assert isinstance(ensemble, Ensemble)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as parent:
        (directory := Path(parent, "model")).mkdir()
        try:
            timm_directory.write_timm_model(directory, ensemble, record)
            actual = timm_directory.compute_probabilities(
                directory, reference.pixels, ensemble.activation
            )
        except (RuntimeError, AttributeError) as error:
            raise CoteachError(
                f"timm's classifier for {record.architecture} is not one linear layer; "
                "choose another format"
            ) from error
        card = format_card(out.name, record, _TIMM_USAGE, reference.check_outputs(actual))
        write_file(directory / "README.md", _HUB_HEADER + card)
        directory.rename(out)


def _compute_reference(predictor: Predictor, is_exact: bool) -> Reference:
    """Rounding matters most on unfamiliar images, so an inexact export gets the run's own."""
    pixels = load_probe_images(predictor.preprocessing.size)
    if not is_exact and len(own := load_training_pixels(predictor, CHECKED_IMAGE_COUNT)):
        pixels = own
    engine, class_count = predictor.get_engine("cpu", 1), len(predictor.record.classes)
    outputs = np.concatenate([engine(image[None]) for image in pixels])
    return Reference(pixels, outputs[:, :class_count], is_exact)
