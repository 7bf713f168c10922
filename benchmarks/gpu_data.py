"""Generated photos and weights, so that the GPU benchmark needs no network and no data set."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from coteach.config.settings import DINOV2_SMALL
from coteach.data.probes import load_probe_images
from coteach.parallel import count_cores, create_process_pool

CLASS_COUNT, NOISE_RATE = 10, 0.2
SIZES = [(224, 298), (298, 224), (224, 299), (224, 398), (224, 224)]  # as in the clothing photos


def write_photo_chunk(paths: list[str]) -> None:
    """Random crops of real photographs, tinted by class."""
    scenes = [Image.fromarray(pixels) for pixels in load_probe_images(512)]
    tints = np.random.default_rng(0).integers(0, 256, (CLASS_COUNT, 3)).tolist()
    for path in paths:
        index = int(Path(path).stem)
        random, size = np.random.default_rng(index), SIZES[index // CLASS_COUNT % len(SIZES)]
        left, top = (int(random.integers(512 - side)) for side in size)
        crop = scenes[random.integers(len(scenes))].crop((left, top, left + size[0], top + size[1]))
        tint = Image.new("RGB", size, tuple(tints[index % CLASS_COUNT]))
        Image.blend(crop, tint, 0.3).save(path, quality=85)


def write_photos(directory: Path, count: int) -> tuple[list[str], np.ndarray]:
    """Their paths, and their noisy labels."""
    directory.mkdir(exist_ok=True)
    paths = [str(directory / f"{index:06}.jpg") for index in range(count)]
    with create_process_pool(core_count := count_cores()) as pool:
        list(pool.map(write_photo_chunk, [paths[n::core_count] for n in range(core_count)]))
    random, labels = np.random.default_rng(1), np.arange(count) % CLASS_COUNT
    flipped = (labels + random.integers(1, CLASS_COUNT, count)) % CLASS_COUNT
    return paths, np.where(random.random(count) < NOISE_RATE, flipped, labels)


def write_table(path: Path, images: list[str], labels: np.ndarray) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *zip(images, labels, strict=False)])
    return path


def write_random_weights(directory: Path, architecture: str = DINOV2_SMALL) -> str:
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    state = timm.create_model(architecture).state_dict()
    for name, tensor in state.items():
        if name.endswith("gamma"):  # At its initial 1e-5 the features would ignore the image.
            tensor.fill_(0.5)
    safetensors.torch.save_file(state, path := directory / f"{architecture}.safetensors")
    return str(path)
