"""The Python interface. It only joins the other packages, and may import any but `cli`, `compat` and `doctor`.

`recording` has `stepscope.profile`, and needs torch. `reading` has `load` and `diff`, and does not. They answer through
`source`, and hand every answer out as a `Result`. `after_job` has what follows a recording.
"""
