"""The implementation, in one wing for each stage of the flow. Nothing here is public.

    api
    write | read | inspect
    relabel
    device
    index
    packing
    base

A wing imports only those below it. See docs/architecture.md.
"""
