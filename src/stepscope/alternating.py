"""The one rule for a loop that acts and learns by turns: the job places windows by it, and readers count steps."""

MOST_TURNS = 32  # steps of one optimizer for each of another's
LEAST_SHARE_OF_ACTING = 0.15  # of the time; less is rather a sample or an evaluation now and then
_SMALLER = 4


def may_be_an_action(batch: int, learning_batch: int) -> bool:
    """Of a call without gradients or a loader. A teacher, a target network and most evaluations get full batches."""
    return 0 < batch * _SMALLER <= learning_batch
