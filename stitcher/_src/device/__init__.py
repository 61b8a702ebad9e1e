"""Moving arrays between the host and devices, and the memory that this takes."""
