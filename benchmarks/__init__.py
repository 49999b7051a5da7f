"""jaxpca beside its peers. Run `python -m benchmarks --help` from the checkout."""
