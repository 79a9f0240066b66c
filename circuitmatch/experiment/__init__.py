"""The one way in which a model is measured: replace sites, score the result, give an interval.

Verdicts, head descriptions, diagnosis and discovery all choose on a `Selection`, and then measure
what they chose on the test split. Nothing here searches, and nothing here gives a verdict.
"""
