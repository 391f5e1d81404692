from torch import nn
from torchvision.models import DenseNet


def make(num_classes: int, growth_rate: int = 32) -> nn.Module:
    return DenseNet(growth_rate, block_config=(4, 6, 8), num_classes=num_classes)
