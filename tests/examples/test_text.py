"""The models of text reach the results that they state."""

from examples.text import char_lstm, transformer


def test_the_lstm_closes_the_tags_that_it_opens():
    assert char_lstm.main(written=1500) > 0.9


def test_the_transformer_sorts_words_that_it_never_saw():
    assert transformer.main() > 0.98
