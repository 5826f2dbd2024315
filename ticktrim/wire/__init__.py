"""Generated stubs and message codecs."""
