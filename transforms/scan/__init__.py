"""`scan`: a loop whose body is traced once, and then runs without Python."""
