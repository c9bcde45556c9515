"""Whether this process is a command of stepscope's that reads. Only then may it be forked, or tuned for speed."""

is_ours = False
