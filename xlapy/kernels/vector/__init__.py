"""Schedules for a SIMD processor: one thread to a task, with explicit vectors."""
