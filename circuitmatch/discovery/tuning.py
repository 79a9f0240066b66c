"""The costs and cut-offs by which discovery proposes programs.

They decide what is tried, and never what is reported: every program is judged by
`experiment/criteria.py`, on inputs that the search did not see. A step costs about 1.
"""

# ----- Reading heads

SHARP = 0.97
"""A head with this share of its attention in its windows counts nothing over the prefix."""
CLEAR_WINDOW = 0.4
"""A head clearly reads a window that has this share of its attention."""
FAINT_TAIL = 0.1
"""Attention beyond a window is negligible under this share of its greatest height."""
LATEST = 0.8
"""A head reads the latest position of a kind if such positions have this share of its attention."""
LOOKUP_GAIN = 0.1
"""A look-up must explain this much of one query's attention in each sequence."""
LEADS = 0.05
"""A head clearly counts what explains this share of its values, beside what explains most."""

# ----- Reading values and MLPs

HELD = 0.95
"""A site holds a value if a probe's R² is at least this."""
IS_SUM = 0.995
"""A choice between numbers adds nothing if a sum of them gives this share of its variance."""
HELD_SUM, STANDS_OUT = 1e-4, 100
"""A site holds a weighted sum if a probe misses under the first share of it, and the second times
more of any other sum of the same terms."""
MISSED = 0.02
"""A formula stands for a Boolean of the model if it misses at most this share of the rarer side."""

# ----- Writing programs

CLEAR_COST, UNCLEAR_COST, HELD_COST = 0.3, 0.9, 0.08
"""Of a count that a head clearly holds, of one that it may hold, and of a test that a site holds.
Programs through the model's own steps must come out cheaper than others with the same answers."""
GUESS_COST = 1.2
"""Of a count that no head was seen to hold."""
JOIN_COST = 0.3
"""Of each `and` and `or`."""
ODD_SUM = 0.8
"""A sum that costs more has many terms or large weights, and may stand in for a clause."""
SLIPS = 600
"""A unit of cost must mend one in this many of the rarer answers, unless it mends them all."""
TERM_GAIN = 0.8
"""Another term of a weighted sum must leave at most this share of the loss."""
RARE_TOKEN = 0.001
"""A token that the model predicts less often than this is taken for a slip."""
INTEGER_FIT = 0.95
"""A count is tried as the answer if it equals the model's at this share of the positions."""
EDIT_GAIN = 0.001
"""Each edit of a program to mend must put right this share of the answers."""
