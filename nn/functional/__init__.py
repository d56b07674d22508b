"""Array operations that the layers share."""
