"""The worker pool.

A job is a row, and the row is the truth. DBOS carries deliveries of it to the workers. Whenever a job goes
back to the queue or is cancelled, its delivery number rises, which fences off whoever had it before.
"""
