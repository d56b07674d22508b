"""Copying, sharing and printing a Matrix."""
