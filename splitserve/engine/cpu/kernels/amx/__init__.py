"""The kernels of a CPU with AMX, whose tile registers multiply 16 rows at once."""
