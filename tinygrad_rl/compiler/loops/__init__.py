"""Stage 3: lower the program to loops, fuse them, and give them memory."""
