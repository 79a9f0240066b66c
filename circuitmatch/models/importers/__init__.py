"""Each source of a model, read into a `Transformer`."""
