"""Checkpoints and other weight files. Each format reads into, and writes from, a `Contents`."""
