"""`ticktrim score`: the signals that a server would have given for files of ticks."""
