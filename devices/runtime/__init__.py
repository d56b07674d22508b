"""Views of device memory, and launching kernels on them."""
