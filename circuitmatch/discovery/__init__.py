"""Finding a program for a model, from its outputs and activations alone."""
