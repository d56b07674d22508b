"""The expression graph: tracing it, and evaluating it with NumPy."""
