"""Stage 2: find what a step reads from outside, and check it on each call."""
