"""A user's own `nn.Module`, mapped by what it computes into a model that TransformerLens runs."""
