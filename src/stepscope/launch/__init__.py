"""The code that runs beside the job: it makes the run folder, starts the job, relays signals and completes the logs.

Start at `job.py` and `folder.py`. `hook/sitecustomize.py` is how `capture` gets into the job. This package imports
`contract`; only the recording of Ray's workers imports `capture`.
"""
