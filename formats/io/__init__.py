"""Paths and streams: whole reads, atomic writes, and errors that name the file."""
