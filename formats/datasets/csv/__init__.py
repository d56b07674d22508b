"""Data sets in CSV files."""
