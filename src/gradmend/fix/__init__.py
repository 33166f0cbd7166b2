"""From findings to a verified patch: repairs propose edits, and a proof that reruns the script decides."""
