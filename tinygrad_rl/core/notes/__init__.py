"""What the forward pass notes for derivations, pictures and error messages.

Backpropagation reads none of it. It lies beneath ``derivation`` only because it has to be written
while the operations run.
"""
