"""The ways to pick the rows of a batch."""
