"""What is worth fixing in a step, and what each fix would save."""
