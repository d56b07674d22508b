"""The kernels of an optimizer's step."""
