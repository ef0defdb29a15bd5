"""What goes wrong in an audit's finding without each of its checks, and nothing else."""
