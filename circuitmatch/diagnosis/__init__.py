"""How far a model generalizes and, if it fails, which step is at fault and why."""
