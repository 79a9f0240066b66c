"""Figures of a report. Each draws on a given `ax` and changes no global setting."""
