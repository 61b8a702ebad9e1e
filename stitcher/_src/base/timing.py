"""How long our threads and calls wait, in seconds."""

# Our threads let this long pass before they begin work that nobody waits for. By then the caller
# has dispatched its next program. Sooner, they would fight it for the GIL while the device idles.
HEAD_START = 0.01

TIMEOUT = 600.0  # A call that waits gives up after this long, unless it is told otherwise.
POLL = 0.05  # Between looks at something that cannot notify us, such as another host.
