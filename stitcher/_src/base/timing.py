"""How long our threads and calls wait, in seconds."""

TIMEOUT = 600.0  # A call that waits gives up after this long, unless it is told otherwise.
POLL = 0.05  # Between polls of something that cannot notify us, such as another host.
