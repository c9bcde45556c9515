"""What does torch.compile cost and gain, and what keeps it from gaining more?

Start at `overview`, which adds the totals to `breaks`, `recompiles` and `cuda_graphs`. `explanations` puts torch's
reasons into plain words.
"""
