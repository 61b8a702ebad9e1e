"""The implementation, in one subpackage for each stage of the flow. Nothing here is public.

    api
    write | read | inspect
    relabel
    device
    index
    packing
    base

Each imports only those below it. See docs/architecture.md.
"""
