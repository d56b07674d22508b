"""The loops that a traced body is put into: map, reduce and contract."""
