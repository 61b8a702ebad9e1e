"""A pool: many rows on the device, from which a jitted learner draws with no help from the host.

Reading one row decodes a whole chunk. So a pool is made of *stretches* of consecutive states, which
use all of their chunks, and the device shuffles their rows.

Every row is exactly as likely as in `sample`, in a pool of any size. The host draws a row as
`sample` does, and cuts a stretch at a uniform offset around it. So a stretch that holds n rows is n
times as likely as one that holds a single row. The device draws a stretch uniformly, and then one
of its n rows.
"""
