"""The functions of `tercet.numpy`, with NumPy's names and signatures. Only differences from NumPy have a docstring.

Most are written with Matrix's operators, views and indexing, and so need no kernel of their own.
"""
