# Looking for its doctests would start MPI in this process.
collect_ignore = ["on_ranks.py"]
