"""Stage 1: run a step on tracers, and record its program."""
