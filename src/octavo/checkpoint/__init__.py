"""Checkpoints: where their files are, what their config says, and their weights."""

from octavo.checkpoint.folder import Checkpoint, locate, open_checkpoint

__all__ = ["Checkpoint", "locate", "open_checkpoint"]
