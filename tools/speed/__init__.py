"""The speed and scale targets, measured side by side (`make benchmark`)."""
