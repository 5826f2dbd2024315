"""From ticks to signals: a model, its window calls, and the compiled step that serves its streams."""
