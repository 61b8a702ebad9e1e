"""A pool: a ring of independent `Rows` on the device, which a jitted learner draws from alone."""
