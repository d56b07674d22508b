"""The arithmetic of the layers and losses, as plain functions with gradients."""

from .activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, tanh
from .attention import scaled_dot_product_attention
from .classification import cross_entropy, nll_loss
from .convolution import conv2d, conv_transpose2d
from .embedding import embedding
from .linear import linear
from .losses import binary_cross_entropy, binary_cross_entropy_with_logits, huber_loss, l1_loss, mse_loss
from .normalization import batch_norm, layer_norm, rms_norm
from .pooling import avg_pool2d, max_pool2d
from .recurrent import gru_cell, lstm_cell
from .resizing import adaptive_avg_pool2d, interpolate

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv2d",
    "conv_transpose2d",
    "cross_entropy",
    "embedding",
    "gelu",
    "gru_cell",
    "huber_loss",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "lstm_cell",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]
