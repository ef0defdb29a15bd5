"""Shows that a change moves no number, by hashing the same results at two commits."""
