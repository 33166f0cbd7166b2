"""Runs of a script, patched or not, each in a process of its own and stopped as soon as it has told enough."""
