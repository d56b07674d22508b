"""Elementary functions and random numbers, as traced arithmetic."""
