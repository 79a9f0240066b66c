"""What a head does, as an operation: what it reads, how it weighs that, and what it carries.

An operation is data. It gives the head's mask, its expression in C-RASP and its words, and
reports, repairs and discovery all take those from here.
"""
