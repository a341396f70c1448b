"""A kernel's part in a snapshot. All of it runs confined, with no more rights than the agent's own code.

errands         the supervisor's orders
image_unsafe    an exact one: the process's memory, with its threads. image.c does what Python cannot
open_files      its descriptors
renewal         what a restored process must not share with the one that was saved
variables       a portable one: its variables, pickled
"""
