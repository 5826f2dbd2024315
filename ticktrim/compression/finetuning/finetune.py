from ticktrim.compression.finetuning.distiller import available

__all__ = ["available"]
