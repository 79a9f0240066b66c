"""Evidence that is shown beside the verdict. No verdict rests on it."""
