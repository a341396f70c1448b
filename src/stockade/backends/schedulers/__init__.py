"""Runs sandboxes in the jobs of a batch scheduler. A job confines nothing, so it runs a node agent, which does.

    caller ── submitter (sh) ── srun or qsub ··· scheduler ··· job: dial ── node agent ── native sandboxes
       └──────────────────────────────── TLS ◄───────────────────────┘

The submitter ends the job when the caller closes it or dies. The job is told the hash of our certificate, and tells us
the hash of a token of its own through its output, which only the scheduler and its user can write. Neither hash is
a secret, so nothing that the scheduler carries or records is one.
"""
