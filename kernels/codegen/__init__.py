"""Printing a graph as C, CUDA or OpenCL source."""
