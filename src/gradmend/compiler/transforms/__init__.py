"""Passes from a graph to a graph, one to a file."""
