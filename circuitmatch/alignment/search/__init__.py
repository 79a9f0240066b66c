"""From the selection split to a frozen hypothesis."""

from circuitmatch.alignment.search.placing import search

__all__ = ["search"]
