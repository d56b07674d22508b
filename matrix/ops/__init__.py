"""The operations of a Matrix, on views."""
