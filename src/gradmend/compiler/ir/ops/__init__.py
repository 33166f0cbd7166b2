"""The table of primitives. Everything that users write is spelt in these."""
