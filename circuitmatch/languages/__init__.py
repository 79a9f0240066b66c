"""Regular languages: reading them, deciding whether they have a program, and writing it.

Nothing here imports torch. Other libraries are imported where they are used, since every command
imports the built-in tasks.
"""
