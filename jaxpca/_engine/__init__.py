"""The forward computation: a plan, the loop of deflation on one of four routes, and the finish."""
