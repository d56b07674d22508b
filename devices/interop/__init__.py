"""Views of other libraries' arrays."""
