"""Measurements that the docs quote. They use only the public API."""
