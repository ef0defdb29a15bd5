"""How well the splits keep copies and groups together, and nothing else."""
