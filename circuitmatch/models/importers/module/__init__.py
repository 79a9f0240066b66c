"""A user's own `nn.Module`, read into a `Transformer` by what it computes."""
