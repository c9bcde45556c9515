"""Which rank do the others wait for, and what does communication cost?"""
