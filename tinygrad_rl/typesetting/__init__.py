"""Mathematics as text, LaTeX and HTML. Nothing here knows of graphs or gradients.

A ``formula`` is a tree, and a ``document`` is a list of equations, prose and tables. A ``style``
spells a formula. ``text``, ``latex`` and ``markup`` each set a document in one medium, and
``worked`` gives an object all three. ``labels`` is the style of the text in pictures, and
``symbols`` reads a name such as ``w^2_12``.
"""
