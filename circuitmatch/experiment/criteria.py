"""The thresholds that a verdict, a description, a blame or a discovered program rests on.

What a report states is decided on the test split, by an interval: see `Mark`. What is only chosen
is chosen on the selection split, where the measured value will do, since the choice is then tested.
All of these are conventions, and `docs/validation.md` has the error rates that they give.

Sample sizes are in `sizes.py`. The costs and cut-offs by which discovery proposes programs are in
`discovery/tuning.py`; whatever it proposes is judged here.
"""

from circuitmatch.experiment.estimate import Mark

# ----- Any share

FEWEST_CASES = 20
"""A share is judged only on this many positions, since one slip among fewer is 5% or more."""
FEWEST_SEQUENCES = 5
"""They must come from this many sequences, since those of one sequence fail together."""
SMALL_LANGUAGE = 64
"""Fewer different inputs are not split, since half of them would lack most of their cases. If a
user asks for under twice as many sequences, half of that number takes its place."""

# ----- Behaviour

AGREES = Mark(0.98, floor=0.9)
"""The share of scored positions at which model and program agree. Trained models slip now and
then, so it is under 1. A model that misses it `disagrees`. The same share of answers must survive
with the heads outside the hypothesis resampled; if it is missed, those heads are needed."""
ON_EACH_ANSWER = Mark(0.8, floor=0.0)
"""Agreement on any one answer, so that a rare answer cannot be wholly wrong unnoticed. It
decides `disagrees`, and whether other heads are needed, as `AGREES` does."""

# ----- Steps

PASSES = Mark(0.9, floor=0.8)
"""The IIA of a step. An intervention adds slips to the model's own, so it is under `AGREES`."""
MARGIN = 0.2
"""To pass, an IIA's interval must lie above chance, and clear the control by this or by half of the
control's errors, since a fitted control can come nearer than this to 1. To be partial, it must
clear both by this."""
LARGEST_MOVE = 0.25
"""The most weight that one change of output has in an IIA. Any noise breaks an equality, so a site
must also be seen to bring one about."""
CLOSE_CALL = 0.02
"""If an interval on the selection split comes this near `PASSES`, the test gets more bases."""
NO_LOSS = 0.0025
"""A site is spare if dropping it clearly changes the IIA by less than this ..."""
NO_SHIFT = 0.01
"""... and it clearly moves the logits less than this share of the way to the new output."""
UNSEEN_SETS = 0.001
"""The inputs show all the sets that can be answers if at most this share of answers is unique."""

# ----- Rivals

AHEAD = 0.5
"""A side wins a contest if the interval of its share of the sequences that take sides lies above
this. That takes 6 to 0, 8 to 1, or 10 to 2, about as in a sign test."""
DECIDED = 0.25
"""The winner must also be followed on this share of all the cases. A model that follows
neither side on nearly all of them has settled nothing."""
CASES_AN_ENTRY = 2
"""A table is a rival only if it has this many cases for each entry. Else it has memorised them."""
HOLDS_MORE = Mark(0.5, floor=0.25)
"""The share that a probe must read of what a rival leaves unexplained. The rival wins if it is
clearly under the floor."""
READ_BETTER = Mark(1.5, floor=1.0)
"""Of two forms of a step, a location holds the one whose probe misses this many times less."""
READ_EXACTLY = 1e-4
"""A probe that misses less than this share is as good as any other that does."""
SAYS_MORE = 0.01
"""Steps say more than some values if a regression on those leaves this share of their variance."""

# ----- What a summary adds

CLOSER = 0.5
"""A near miss explains a disagreement only if it leaves at most this share of the errors."""
UNDER_CONSTANT = 0.5
"""Under this share of a constant answer's agreement, the vocabulary is likely in a wrong order."""
LEFT_OUT = 0.25
"""A note warns if the positions with no answer are over this share of those with one, since the
verdict then says little of them."""

# ----- Choosing a location

TIE = 0.01
"""The simplest location whose IIA is this close to the best is taken."""
HOPELESS = 0.86
"""A location is dropped if its interval on a few bases ends below this: four ties under a pass."""
SETTLED = 0.015
"""An interval this narrow can tell apart locations that are not tied, and needs no more bases."""
CLEAR_PASS = 0.95
"""Larger locations pass more easily, so they are tried only if no simple one reaches this."""
CLEARLY_COMPLETE = 0.99
"""If this share of the answers survives without the other heads, `AGREES` should hold on other
inputs too. Discovery stops at a program that has it, and whose steps reach `CLEAR_PASS`."""
WRITES_EXACTLY = 0.05
"""An MLP may write a step if a probe misses at most this share of it, or the least of any."""
READABLE = 0.2
"""A subspace is tried only where a probe misses less than this share of the steps."""
WORTH_TURNING = 0.5, 0.98
"""Learned directions are refined if their first IIA lies between these. Below, refining adds far
less than they lack."""
MOST_SLANT = 2.0
"""A learned projection differs from an orthogonal one by at most this norm. With no limit, it could
amplify a trace that the model does not use."""
LEAST_EFFECT = 0.05
"""That norm weighs each direction by its effect on the output, but by no less than this share of
the greatest, since a gradient misses what lies beyond a threshold."""
WORTH_SEARCHING = 0.25
"""Sets and subspaces of some heads are searched if, alone or all together, they bring about this
share of the changes of output."""
LEAST_SHARE = 0.05
"""The weakest sites are dropped from a learned location, up to this share of the step in all."""
TRIMMING_COSTS = 0.05
"""Fewer are dropped if the IIA falls by more than this, which their shares cannot account for."""
STILL = 1e-6
"""A head or an MLP is ignored if its output varies less than this share of the liveliest's."""

# ----- Describing heads

KEEPS = Mark(0.9, floor=0.75)
"""The share of whole sequences that keep their answers with a head replaced by its operation.
One slip loses a whole sequence, so it is under `AGREES`. Its interval must also lie above the
control's. Heads whose means keep the floor are described only together with others."""
RESTORES = Mark(0.5, floor=0.25)
"""The share of the mean's effect on the log-odds that an operation undoes. Where other heads cover
for a head, any operation would keep the answers."""
SPARED = 0.98
"""Heads are not listed if this share of sequences keeps its answers with them at their means."""
READY = 0.9
"""A head may read a step if this share of the step lies in earlier layers."""
IDLE_ROLE = 0.05
"""A head does nothing at a token if its mean there has under this share of its largest effect,
and nothing in a team if it has under this share of the greatest member's."""
KEPT_TIE, RESTORED_TIE = 0.03, 0.05
"""The simplest operation that is this close to the best, on both counts, is taken."""
KEPT_TIE_SEQUENCES = 1.5
"""Operations this many sequences apart are tied too, since among few, one more says nothing."""
LEAVES_LESS = 2
"""A costlier operation is taken only if it leaves this many times less of the head's effect."""
READS_MOST = 0.5
"""A reading is tried only if it has this share of the attention, or it would describe the rest."""
WORTH_ITS_COST = 0.9
"""A costlier operation is tried only if its error is at most this share of the cheaper ones', and
a period only if it is at most this share of the placebo's."""
EXACT_PATTERN = 0.01
"""Added to the attention that a reading misses, since gains among all but exact fits are noise."""
ASTRAY = 0.3
"""A reading is dropped if it misses this much more of the attention than the best."""
ALIKE = 0.75
"""Under this overlap, a reader is told that a head does not attend as its operation does."""
CARRIED = 0.5
"""A head is said to carry something besides the token only if that explains this share of what the
token leaves of its values. Whatever goes with its true cargo would restore some of its effect."""
SEEKS_COPIES = 2
"""Attention is written as a match if copies of the current token weigh this many times others."""
SEEN_DISTANCE = 0.05
"""A distance is judged only if this share of the queries can see that far."""
FLAT = 0.9
"""Attention is even over a window if its least height is this share of its greatest."""
HIGH = 0.5
"""A distance is in a window or a period if its height is this share of the greatest, which is the
usual width of a peak."""
LEAST_TURNS = 3
"""A period must come round this many times, since two peaks are only two offsets."""
PERIODIC = 0.5
"""A period is proposed if it explains this share of how attention or a vector varies."""
PERIOD_TIE = 0.1
"""The least period that explains this nearly as much as any is taken, since multiples do too."""

# ----- Longer inputs

GENERALIZES = Mark(0.75, floor=0.6)
"""The share of whole sequences that are right in a range. Long ones have many chances to slip."""
HOLDS = Mark(0.9, floor=0.75)
"""The same share, for a range in which the model has lost next to nothing. It is the level that
a description must keep."""
CLEAR_LOSS = 0.05
"""A range fails if it has this many fewer sequences right than the training lengths, and the two
intervals lie apart. A smaller loss can come from having more positions to slip at."""
FEWEST_TO_SPLIT = 16
"""Fewer longer inputs are not split, since no repair can be confirmed on under eight."""
ACCOUNTS_FOR = Mark(0.25, floor=0.1)
"""The share of the loss at length for which a step is blamed, or a cause named. The selection split
chooses by the level, and the test split confirms by the floor. Several often share the loss."""
SOUND_CONTROL = Mark(0.6, floor=0.5)
"""The share of short inputs that must stay right under a shift or a gap within the training
positions. If most do not, a larger one does harm whatever happens at length."""
REPAIR_TIE = 0.02
"""The mildest repair that is this close to the best is taken."""
CARRIES = 0.95
"""A site outside the hypothesis is repaired with a variable that explains this share of it."""
STILL_HELD = Mark(0.9, floor=0.8)
"""The R² at length of a probe from the training lengths, for a count that the heads still hold."""

# ----- Mending

MENDED = Mark(0.95, floor=0.85)
"""A model is mended if it gets this share of the test inputs wholly right in every range ..."""
SHORT_LOSS = 0.01
"""... and no remedy is taken that costs more than this share at the training lengths."""
SURELY_MENDED = 0.98
"""No harsher remedy is tried once the selection split shows this, which leaves room for chance."""

# ----- Comparing programs

SCORE_DIGITS, AGREEMENT_DIGITS = 1, 2
"""Programs that no duel separates are ranked by these figures rounded, since finer differences
change with the seed."""

# ----- Discovery

COVERS = 0.8
"""A program fits if it reaches `AGREES`, and has an answer at this share of the scored positions.
It is under 1, since a model may follow no rule where it was never trained."""
LEAST_COVERAGE = 0.1
"""A program with an answer at fewer of them is no nearest miss, since it cannot be tested."""
GOOD_ENOUGH = 0.998
"""The search may stop at this agreement, since what is left may be the model's own slips."""
CONFIDENT = 0.9
"""A model whose median probability for its own answers is under this may be untrained."""
AS_EXACT = 2
"""Programs fit alike if one has at most this many times the other's errors, which may be slips."""
STRAY_SEQUENCES = 2
"""They also fit alike if one is wrong on at most this many more inputs: a clause that was fitted
to so few says nothing of others."""
FAR_BEHIND = 0.1
"""A program whose agreement is this far under the winner's is not listed."""
AS_ALIGNED = 0.1
"""Programs whose alignment is this close are ranked by their size."""
