"""Stage 4: write the loops as Python, and turn that into machine code."""
