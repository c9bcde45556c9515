"""The remedies that `tune` tries, one in each file. `change.py` has what they share, and each file's `changes` is its entry.

No remedy changes the algorithm: the batch size, the sampler and the optimizer's arithmetic stay as they are.
"""
