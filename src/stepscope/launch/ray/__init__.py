"""Everything that talks to Ray, which is imported only when it is asked for.

`tasks.py` spreads work over a cluster that `cluster.py` starts or connects to. Readers import those two, so they must
not import `capture`. `worker.py` records a Ray Train worker, and `mirror.py` carries its files to `inbox.py`.
"""
