"""The forward computation: choose a plan, run its fast stage, repair, and finish."""
