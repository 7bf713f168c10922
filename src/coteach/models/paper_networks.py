"""The two backbones of the paper that timm does not have. Both train from scratch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torchvision import models


def build_vgg19() -> tuple[nn.Module, int]:
    """Build VGG-19 with batch norm, up to its first 4096-wide ReLU, for images of 64 pixels."""
    convolutions = models.vgg.make_layers(models.vgg.cfgs["E"], batch_norm=True)
    for layer in convolutions:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolutions, nn.Flatten(), nn.Linear(512 * 2 * 2, 4096), nn.ReLU()), 4096


def build_cifar_resnet18() -> tuple[nn.Module, int]:
    """Build ResNet-18 with a 3×3 stem and no max pooling."""
    network = models.resnet18()
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = network.fc = nn.Identity()
    return network, 512


@dataclass(frozen=True)
class PaperBackbone:
    build: Callable[[], tuple[nn.Module, int]]  # the network and the width of its output
    size: int
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    ends_in_dropout: bool = False


PAPER_BACKBONES = {
    "paper-vgg19": PaperBackbone(build_vgg19, 64, ends_in_dropout=True),
    "paper-resnet18": PaperBackbone(
        build_cifar_resnet18, 32, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)
    ),
}
