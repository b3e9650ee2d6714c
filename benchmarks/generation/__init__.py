"""Models that generate: their quality, their speed, and the clients that run them."""
