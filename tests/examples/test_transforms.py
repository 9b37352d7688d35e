"""The examples of the transforms reach the results that they state."""

from examples.transforms import maml, many_seeds, per_example_gradients


def test_maml_learns_weights_that_adapt_in_one_step():
    before, after = maml.main()
    assert after < before / 3


def test_the_longest_gradients_are_those_of_the_wrong_labels():
    assert per_example_gradients.main() >= 18


def test_more_hidden_units_let_more_seeds_learn_xor():
    solved = many_seeds.main()
    assert 16 < solved[2] < solved[4] >= 31
