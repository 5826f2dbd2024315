"""What ticktrim asks of the operating system: cores, timers and child processes."""
