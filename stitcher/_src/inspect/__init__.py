"""Inspection of a store: its episodes, tables, sizes and damage."""
