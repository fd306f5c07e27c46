"""Schedules for a GPU: a task is a block of threads, which share a small memory."""
