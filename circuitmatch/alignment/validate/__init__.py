"""The tests of a frozen hypothesis, on the test split. Nothing here changes it."""
