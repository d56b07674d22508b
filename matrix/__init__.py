"""Matrix, the array type that lives on a device, and Parameter."""
