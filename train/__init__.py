"""Training: the session, its callbacks, and ready-made recipes."""
