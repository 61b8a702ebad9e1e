"""Fewer bytes for a row, before it leaves the device."""
