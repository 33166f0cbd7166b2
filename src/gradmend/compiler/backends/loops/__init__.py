"""A graph as loops over scalars, and the passes that tidy them."""
