"""Planning and running an optimizer's step."""
