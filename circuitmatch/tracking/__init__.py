"""Following a program's steps through the checkpoints of one training run."""
