"""What a store holds and where. Importing this wing does not import JAX."""
