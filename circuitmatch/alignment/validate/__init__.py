"""The five tests of a frozen hypothesis. Nothing here changes it."""
