"""`EpisodeBuffer`, `Sampler` and `in_jit`, and the engines that they share."""
