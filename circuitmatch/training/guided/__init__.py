"""Training towards a program, so that the model computes its steps at known sites."""
