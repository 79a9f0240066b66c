"""What stored results hold, and how earlier ones are read. Nothing here measures or draws."""
