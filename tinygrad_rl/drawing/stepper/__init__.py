"""The page that steps through the forward and the backward pass. The lab shares it.

``scene`` writes a view's numbers and formulas as plain data, the modules of ``front`` show that
data, and ``page`` puts both in one file.
"""
