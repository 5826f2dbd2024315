"""`ticktrim export`: a model as a program file, with the C library that runs it."""
