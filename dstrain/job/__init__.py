"""The life of the processes: signals, stalls and failures on any rank."""

from dstrain.job.watchdog import Job

__all__ = ["Job"]
