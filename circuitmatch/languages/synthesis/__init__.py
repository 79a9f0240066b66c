"""Writing a program for a machine that counts can follow.

Each edge of the machine is a case that a position can be in. A count has a range of values in
each case, so a test of it is true, false or unknown there. Levels of counts are added until the
tests tell apart every two cases with different answers.
"""
