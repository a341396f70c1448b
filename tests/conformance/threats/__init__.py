"""The five threats.

Each test runs bounded code against a canary of its own making and checks the canary from the host. Its control runs
the same code unconfined, or with the limit lifted, against a second canary, to show that the check can fail.
"""
