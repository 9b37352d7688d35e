"""The page that steps through the forward and the backward pass."""
