"""The batch-normalised layers that every part of the network shares."""

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

# OpenPCDet's values, not torch's defaults.
NORM_EPS, NORM_MOMENTUM = 1e-3, 0.01


def add_norm_and_relu(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    """Return `conv` followed by batch norm and ReLU."""
    return [conv, nn.BatchNorm2d(conv.out_channels, NORM_EPS, NORM_MOMENTUM), nn.ReLU(inplace=True)]


def make_conv3x3_block(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    return add_norm_and_relu(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False))


def fold_batch_norm(network: nn.Module) -> None:
    """Fuse each 2D batch norm into the preceding convolution. The network is then inference-only."""
    network.eval()
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index in range(1, len(layers)):
            conv, norm = layers[index - 1], layers[index]
            if isinstance(conv, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d):
                layers[index - 1] = fuse_conv_bn_eval(conv, norm, transpose=conv.transposed)
                layers[index] = nn.Identity()
