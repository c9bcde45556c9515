"""Makes the reference pages from the declarations in the source: PYTHONPATH=tests python tests/reference.py"""

_RESULTS = {
    "summary": "diagnose.summary.Summary",
    "steps": "analyses.steps.StepsResult",
    "ops": "analyses.operators.OpsResult",
    "modules": "analyses.modules.ModulesResult",
    "kernels": "analyses.kernels.KernelsResult",
    "lines": "analyses.lines.LinesResult",
    "device": "analyses.device.DeviceResult",
    "memory": "analyses.memory.usage.MemoryResult",
    "ranks": "analyses.ranks.comparison.RanksResult",
    "whatif": "diagnose.whatif.prediction.WhatifResult",
    "diff": "analyses.diff.comparison.DiffResult",
    "sql": "analyses.sql.SqlResult",
    "trigger": "launch.triggering.TriggerResult",
    "doctor": "doctor.result.DoctorResult",
    "peaks": "peaks.listing.PeaksResult",
    "benchmark": "benchmarking.result.BenchmarkData",
}
