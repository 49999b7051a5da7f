"""The kinds of thing that can be fitted. What differs between them is a method."""
