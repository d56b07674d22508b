"""The built-in callbacks of a training session."""
