"""Times an engine in this process, or the ordinary server in a child process."""
