"""All that a model holds: finding it (``contents``), and putting it back (``isolation``)."""
