"""The built-in back ends, and what they share."""
