"""Local and remote file access, atomic writes, caches and output directories."""
