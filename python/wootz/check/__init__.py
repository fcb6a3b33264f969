"""`wootz check`, and the float64 oracles that it shares with the tests."""
