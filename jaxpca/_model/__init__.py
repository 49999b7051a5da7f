"""The formulas of a fitted model, which serve both implementations."""
