"""What runs a graph: machine code (`loops`, then `cpu`), the framework, or Python."""
