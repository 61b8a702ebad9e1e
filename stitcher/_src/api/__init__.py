"""The buffer, samplers and mixtures, and the calls that they share."""
