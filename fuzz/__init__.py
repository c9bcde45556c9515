"""Damages small sources at random, and checks that each is answered or refused in one line."""
