"""`make gpu-check`: all that needs a GPU, in one resumable command that needs only the toolkit."""
