"""From the selection split to a frozen hypothesis, and the number of bases to test it on."""
