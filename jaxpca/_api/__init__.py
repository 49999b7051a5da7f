"""The public functions, a family to a file. Each checks its arguments and calls `_impl`."""
