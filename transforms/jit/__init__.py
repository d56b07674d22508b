"""`jit`: a function is traced once for each kind of call, and then replayed without its Python."""
