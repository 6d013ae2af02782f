"""Submission builds, and the recording and forecasting of their scores."""
