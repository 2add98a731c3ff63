"""A drafter: one small block that guesses a model's next few tokens from its hidden states."""
