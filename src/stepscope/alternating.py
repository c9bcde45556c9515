"""The one rule for a loop that acts and learns by turns: the job places windows by it, and readers count steps."""

FEWEST_ACTIONS = 8  # calls of a model without gradients or a loader, before it learns
MOST_TURNS = 32  # steps of one optimizer for each of another's
_MUCH_OF_THE_TIME = 0.2


def is_acting(batch: int, learning_batch: int, is_in_training_mode: bool, share_of_the_cycle: float) -> bool:
    """Evaluation has batches no smaller than training's, or else is brief and in `eval()` mode."""
    is_smaller = batch < learning_batch or min(batch, learning_batch) < 0
    return is_smaller and (is_in_training_mode or share_of_the_cycle >= _MUCH_OF_THE_TIME)
