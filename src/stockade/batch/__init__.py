"""Many scripts, each in a sandbox of its own.

jobs        what goes in and what comes out
attempt     one job in one sandbox, and whose fault its ending is
crew        the jobs under way, on the runtime's thread
running     `run_many` and `run_many_async`
reading, writing, ledger    the JSON Lines files of `stockade batch`, and the ids seen in them
"""
