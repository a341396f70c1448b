"""A copy-on-write folder: what the guest is shown of it, what it changed, and how that reaches the host.

start       the folder as the sandbox found it, and what is hidden          the folder is hostile
git         its repository, read and written with nothing of it run
programs    its virtual environment, and programs from the caller's home
store       where all this lies on disk, and outlives the caller
trees       reading below a folder, through no link
layers      the guest's writes, in an overlay's upper layer                 the guest wrote these
mirror      the same for a backend with no overlay
changes     those writes, frozen for review
marks       which of them need a person's eye
applying    the one module that writes to the folder
copies      ties these to a running sandbox
"""
