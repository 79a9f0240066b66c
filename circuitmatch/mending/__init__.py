"""Mending a model that fails on longer inputs, in the form that its user has it in."""
