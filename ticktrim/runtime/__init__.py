"""A served model's symbols, tick rules, scheduler, swap and counters, with no transport in sight."""
