"""Functions that transform a user's function."""
