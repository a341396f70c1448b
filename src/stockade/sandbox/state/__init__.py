"""A sandbox's variables and files, apart from any instance. The host stores these bytes, and never parses them.

parts       the bytes, in memory or on disk, and their quotas
carrying    takes them from one instance, and puts them into another
stored      a saved snapshot's file
"""
