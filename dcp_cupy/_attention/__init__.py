"""The whole attention layer: spec, cache, plan and run."""
