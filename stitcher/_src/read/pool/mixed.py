"""The pickle of an earlier release's pool of a `Mixture` names this module."""

from stitcher._src.read.pool.layout import __getattr__  # noqa: F401
