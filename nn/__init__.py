"""Layers and losses, on every device."""

from . import functional
from .gradcheck import check_gradients
from .layer import Layer, Sequential
from .layers.activations import LeakyReLU, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from .layers.convolution import Conv2d
from .layers.dropout import Dropout
from .layers.linear import Flatten, Linear
from .layers.normalization import BatchNorm
from .layers.pooling import AvgPool2d, MaxPool2d
from .losses import BCELoss, CrossEntropyLoss, HuberLoss, Loss, MSELoss, NLLLoss

__all__ = [
    "AvgPool2d",
    "BCELoss",
    "BatchNorm",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "HuberLoss",
    "Layer",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "Loss",
    "MSELoss",
    "MaxPool2d",
    "NLLLoss",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "check_gradients",
    "functional",
]
