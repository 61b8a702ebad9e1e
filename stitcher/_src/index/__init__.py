"""What a store holds and where. Importing this subpackage does not import JAX."""
