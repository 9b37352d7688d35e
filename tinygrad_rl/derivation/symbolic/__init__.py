"""Formulas of whole tensors, which come from running the primitives' own rules on symbols.

``symbolic_pass`` runs backprop on ``terms``, which write the ``symbolic_rules`` down, while
``algebra`` and ``simplify`` tidy them. ``restated`` writes the user's calls as a textbook does.
``spelling`` and ``index_form`` make formulas of terms, and ``legend`` explains their signs.
``step_formulas`` gives single steps to pictures and sheets.
"""
