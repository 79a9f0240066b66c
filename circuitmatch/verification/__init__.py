"""Proving a program equal to a language or to another program, or finding where they part.

Both become one circuit with a state: counts, windows and an automaton. A walk over its distinct
states finds a shortest counterexample, and z3 looks for an invariant. Nothing here imports torch.
"""
