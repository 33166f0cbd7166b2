"""Reverse-mode differentiation of scalar loops."""
