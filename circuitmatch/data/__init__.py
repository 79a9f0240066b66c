"""Tokens, batches, and the files that users give and get. Nothing here imports torch."""
