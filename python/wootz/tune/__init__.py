"""`wootz tune`, which times the candidates for the calls that a model makes and records the winners."""
