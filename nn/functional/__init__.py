"""The arithmetic of the layers and losses, as plain functions with gradients."""

from .activations import leaky_relu, log_softmax, relu, sigmoid, softmax, tanh
from .convolution import conv2d
from .linear import linear
from .losses import binary_cross_entropy, cross_entropy, huber_loss, mse_loss, nll_loss
from .normalization import batch_norm
from .pooling import avg_pool2d, max_pool2d

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "conv2d",
    "cross_entropy",
    "huber_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
