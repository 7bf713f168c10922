"""The two backbones of the paper that timm does not have. Both train from scratch."""

from torch import nn
from torchvision import models


def build_vgg19() -> tuple[nn.Module, int]:
    """VGG-19 with batch norm, up to its first 4096-wide ReLU, on the 2×2 map of 64 pixels."""
    convolutions = models.vgg.make_layers(models.vgg.cfgs["E"], batch_norm=True)
    for layer in convolutions:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolutions, nn.Flatten(), nn.Linear(512 * 2 * 2, 4096), nn.ReLU()), 4096


def build_cifar_resnet18() -> tuple[nn.Module, int]:
    """ResNet-18 with a 3×3 stem and no first pooling."""
    network = models.resnet18()
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = network.fc = nn.Identity()
    return network, 512
