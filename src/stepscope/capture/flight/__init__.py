"""The flight recorder: every host operator in fixed-size rings, saved when a step stalls."""
