"""Kernels: scalar arithmetic traced once, then rendered as C, CUDA C or OpenCL C, or evaluated with NumPy."""
