"""Differentiates, compiles and trains NumPy models on CPU, CUDA and OpenCL, with the same bits on each."""

from . import devices, formats, nn, optim, train
from . import numpy as numpy
from .devices import Device, DeviceError
from .devices.registry import get_device, get_num_threads, list_devices, set_num_threads
from .formats.calls import average, load, read_weights, save, save_filters
from .matrix.functions import abs as abs
from .matrix.functions import (
    add,
    clip,
    concatenate,
    divide,
    exp,
    log,
    maximum,
    minimum,
    multiply,
    one_hot,
    power,
    softmax,
    sqrt,
    subtract,
    tanh,
    where,
)
from .matrix.matrix import Matrix, Parameter, asmatrix, matmul
from .matrix.rows import RowGradient
from .matrix.user_kernel import kernel
from .train.checksum import checksum
from .train.prediction import predict
from .train.session import TrainingSession
from .transforms.gradients.calls import grad, hessian, jacobian, stop_gradient, value_and_grad, vjp
from .transforms.gradients.custom import custom_gradient
from .transforms.jit.function import jit
from .transforms.scan.call import scan

__version__ = "0.1.0"

# `abs` and `numpy` are public too, but are left out so that `import *` does not hide the ones that a program has.
__all__ = [
    "Device",
    "DeviceError",
    "Matrix",
    "Parameter",
    "RowGradient",
    "TrainingSession",
    "add",
    "asmatrix",
    "average",
    "checksum",
    "clip",
    "concatenate",
    "custom_gradient",
    "devices",
    "divide",
    "exp",
    "formats",
    "get_device",
    "get_num_threads",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "kernel",
    "list_devices",
    "load",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "nn",
    "one_hot",
    "optim",
    "power",
    "predict",
    "read_weights",
    "save",
    "save_filters",
    "scan",
    "set_num_threads",
    "softmax",
    "sqrt",
    "stop_gradient",
    "subtract",
    "tanh",
    "train",
    "value_and_grad",
    "vjp",
    "where",
]
