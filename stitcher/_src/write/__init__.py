"""From a segment to the store: validate, transfer to the host, queue, stitch."""
