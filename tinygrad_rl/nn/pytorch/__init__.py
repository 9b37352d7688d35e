"""``from_torch``: a PyTorch model as one of ours.

Read ``conversion`` first. ``members`` copies the layers and weights, ``recorder`` follows the
forward pass, ``equivalents`` says each of PyTorch's in NumPy, and ``torch_program`` replays the
record. PyTorch is needed only to convert: the result runs, pickles and loads without it.
"""
