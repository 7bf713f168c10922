"""The trainings that tests run on several ranks, and again in one process for comparison."""

import json
from unittest import mock

import safetensors.torch

import coteach
from coteach import distributed
from coteach.distributed import ranks
from coteach.loaders import image_feed
from coteach.methods import METHODS
from coteach.training.checkpoints import copy_to_cpu
from support.training import MICRO_CNN, fit_whole_networks, load_training_images


def run_two_rank_cases(data, output_directory, tiny, finetune):
    sgd = finetune | {"optimizer": "sgd", "epochs": 1, "batch_size": 37}
    coteach.train(data, output_directory / "finetuned", **sgd)

    extended = tiny | {"adapt": True, "cascade": tiny["backbone"], "epochs": 2}
    coteach.train(data, output_directory / "adapted", **extended)

    micro = sgd | MICRO_CNN | {"epochs": 2, "dropout": 0}
    varied = {"method": ["nested", "nested-coteaching"]}
    coteach.compare(data, varied, seeds=1, test=data, out=output_directory / "compared", **micro)

    sources, labels = load_training_images(data)
    histories = {
        m: fit_whole_networks(sources, labels, micro | {"method": m}).history for m in METHODS
    }
    if distributed.get_rank() == 0:
        (output_directory / "histories.json").write_text(json.dumps(histories))


def run_three_rank_cases(data, output_directory, finetune):
    """The last batch has two images."""
    sources, labels = load_training_images(data)
    settings = finetune | {
        "method": "nested",
        "backbone": "micro-swin",
        "image_size": 8,
        "optimizer": "sgd",
        "learning_rate": 0.05,
        "epochs": 2,
        "batch_size": len(sources) // 2 - 1,
        "validation_share": 0,
    }

    def gather_checked_rows(local, count, gather_rows=ranks.gather_rows):
        assert local.ndim < 4 or count == 2, "the pixels of a full batch were gathered"
        return gather_rows(local, count)

    for name, max_bytes in {"resident": 2**30, "streamed": 0}.items():
        with (
            mock.patch.object(ranks, "gather_rows", gather_checked_rows),
            mock.patch.object(image_feed, "MAX_RESIDENT_HOST_BYTES", max_bytes),
        ):
            (network,) = fit_whole_networks(sources, labels, settings).model.networks
        if distributed.get_rank() == 0:
            safetensors.torch.save_file(copy_to_cpu(network.state_dict()), output_directory / name)
