"""The checks behind `verify`. They share no solver and no tuned kernel with `fit`."""
