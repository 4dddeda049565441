"""Distributed training: communication between ranks, and the DDP, FSDP2 and ZeRO backends."""
