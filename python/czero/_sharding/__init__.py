"""A model's parameters as views of the engine's shards, gathered and reduced by hooks."""
