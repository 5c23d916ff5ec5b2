"""Benchmarks on one GPU. docs/performance.md has the method and the current figures."""
