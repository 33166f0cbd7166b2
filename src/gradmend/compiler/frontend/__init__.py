"""From a Python function to a graph: tracing, and the library of NumPy and SciPy."""
