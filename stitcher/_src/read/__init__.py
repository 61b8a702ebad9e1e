"""From the store to a batch: select rows, draw goals, gather, deliver, assemble."""
