"""Real frameworks under their official instrumentation, and a score of what gpublame makes of them."""
