"""Numerical kernels. They make no choices: a plan gives them their settings."""
