"""Reading a machine, live or from a description, without importing torch."""
