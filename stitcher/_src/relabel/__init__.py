"""The ways to give a row a new goal, and to score the row under it."""
