"""The remedies that `tune` tries, one in each file. Each file's entry is `changes`; `change.py` has what they share.

No remedy changes the algorithm: the batch size, the sampler and the optimizer's arithmetic stay as they are.
"""
