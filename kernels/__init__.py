"""Kernels: scalar arithmetic traced once, then rendered as C, CUDA C or OpenCL C, or evaluated with NumPy."""

# These fill the tracer's library.
from .ir import convert as convert
from .math import division as division
from .math import functions as functions
