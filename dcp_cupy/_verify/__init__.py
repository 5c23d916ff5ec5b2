"""Checks another engine's tensors against float64. Input that cannot be used raises ValueError."""
