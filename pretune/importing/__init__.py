"""Turning a checkpoint of CoOp-family code, as Dassl saves it, into a prompt."""
